"""Models of transformers, called as their users call them."""

import pytest
import torch
import transformers
from support import assert_equal, run_python

import gradwright as gw

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def batch(count, length, labels=None):
    mask = torch.ones(count, length, dtype=torch.long)
    mask[0, -1] = 0
    inputs = {"input_ids": torch.randint(3, 50, (count, length)), "attention_mask": mask}
    return inputs if labels is None else inputs | {"labels": labels}


def classifier():
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, intermediate_size=8)).eval()


def test_keyword_calls_with_and_without_labels(tmp_path):
    model, labels = classifier(), torch.tensor([1, 0, 1])
    gw.ship(model, (), tmp_path / "trains.pt", kwargs=batch(2, 5, labels[:2]))
    gw.ship(model, (), tmp_path / "serves.pt", kwargs=batch(2, 5))
    for name, inputs in (("trains.pt", batch(3, 7, labels)), ("serves.pt", batch(3, 7))):
        result, expected = gw.load(tmp_path / name)(**inputs), model(**inputs)
        assert_equal((result.logits, result[0], result["logits"]), (expected.logits, expected[0], expected.logits))
        assert (result.loss is None) == (expected.loss is None)


@pytest.mark.slow
def test_a_language_model_with_its_default_config_and_tied_weights(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    gw.ship(model, (), tmp_path / "model.pt2", kwargs=batch(2, 5, torch.randint(50, (2, 5))))
    inputs = batch(3, 7, torch.randint(50, (3, 7)))
    assert_equal(gw.load(tmp_path / "model.pt2")(**inputs).logits, model(**inputs).logits)
    torch.save(inputs, tmp_path / "inputs")
    code = """
        import torch
        model = torch.export.load("model.pt2").module()
        model(**torch.load("inputs"))["loss"].backward()
        torch.save({name: p.grad for name, p in model.named_parameters(remove_duplicate=False)}, "grads")
    """
    run_python(code, cwd=tmp_path, without_gradwright=True)
    model(**inputs).loss.backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters(remove_duplicate=False)}
    torch.testing.assert_close(torch.load(tmp_path / "grads"), expected)
