"""The manual's table of packages. `python tests/tried_packages.py` writes it, and a slow test checks each row."""

import site
import sys
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import package_models
import torch
import transformers
from manual_tables import Table
from support import assert_equal, observe
from torch import nn

import gradwright as gw

PAGE = Path(__file__).parents[1] / "docs" / "packages.md"
HEADER = "| Package | Model | `.pt` | `.pt2` | `.onnx` |\n|---|---|---|---|---|\n"


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Around(nn.Module):
    """`call` takes the package's module and the inputs."""

    def __init__(self, inner, call=lambda inner, x: inner(x)):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, *inputs):
        return Reverse.apply(self.call(self.inner, *inputs))


def normal(*shape):
    """Inputs with the batch where `shape` has None, and a size that grows with it where `shape` has `...`."""
    return lambda batch: (3 * torch.randn([{None: batch, ...: batch + 3}.get(size, size) for size in shape]),)


def sentences(batch):
    mask = torch.ones(batch, batch + 3, dtype=torch.long)
    mask[0, -1] = 0
    return torch.randint(3, 50, mask.shape), mask


def text_model(kind, **more):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    inner = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes, **more))
    return Around(inner.eval(), lambda inner, ids, mask: inner(input_ids=ids, attention_mask=mask).last_hidden_state)


def image_model(name, **more):
    config = transformers.AutoConfig.for_model(name, **more)
    return Around(transformers.AutoModel.from_config(config).eval(), lambda inner, x: inner(x).last_hidden_state)


def spiking_jelly():
    from spikingjelly.activation_based import functional, layer, neuron

    net = nn.Sequential(layer.Linear(6, 5), neuron.LIFNode(), layer.Linear(5, 3), neuron.IFNode())
    functional.set_step_mode(net, "m")

    def run(net, frames):
        functional.reset_net(net)
        return net(frames)

    return Around(net, run)


def torchao_qat():
    from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer

    return Int8DynActInt4WeightQATQuantizer(groupsize=4).prepare(nn.Sequential(nn.Linear(8, 4, bias=False)))


def vector_quantiser():
    from vector_quantize_pytorch import VectorQuantize

    return Around(VectorQuantize(dim=6, codebook_size=8).eval(), lambda inner, x: inner(x)[0])


def sparse_attention():
    from entmax import entmax15

    return Around(nn.Linear(6, 6), lambda inner, x: entmax15(inner(x) @ x.transpose(1, 2)) @ x)


class Field(nn.Linear):
    def forward(self, t, y):
        return super().forward(y).tanh()


def adjoint():
    from torchdiffeq import odeint_adjoint

    return Around(Field(3, 3), lambda field, y: odeint_adjoint(field, y, torch.tensor([0.0, 0.5]), method="rk4")[-1])


@dataclass
class Tried:
    package: str
    title: str
    build: Any
    inputs: Any


_DECODER = {"intermediate_size": 16, "num_key_value_heads": 1}
TRIED = [
    Tried("transformers", "BERT", lambda: text_model("bert", intermediate_size=16), sentences),
    Tried("transformers", "GPT-2", lambda: text_model("gpt2"), sentences),
    Tried("transformers", "Llama", lambda: text_model("llama", **_DECODER), sentences),
    Tried("transformers", "Mixtral", lambda: text_model("mixtral", **_DECODER, num_local_experts=3), sentences),
    Tried("transformers", "Mamba", lambda: text_model("mamba", state_size=4, use_cache=False), sentences),
    Tried(
        "transformers",
        "ResNet",
        lambda: image_model("resnet", embedding_size=4, hidden_sizes=[8], depths=[1]),
        normal(None, 3, 16, 16),
    ),
    Tried("snntorch", "Leaky neurons in a loop over time", package_models.LeakyNet, normal(..., None, 6)),
    Tried("spikingjelly", "Neurons in multi-step mode", spiking_jelly, normal(..., None, 6)),
    Tried("brevitas", "A 4-bit convolutional network", lambda: package_models.QuantNet(False), normal(None, 1, 6, 6)),
    Tried("torchao", "Quantisation-aware training", torchao_qat, normal(None, 8)),
    Tried("vector-quantize-pytorch", "A codebook", vector_quantiser, normal(None, ..., 6)),
    Tried("entmax", "Sparse attention", sparse_attention, normal(None, ..., 6)),
    Tried("torchdiffeq", "An ODE with its adjoint", adjoint, normal(None, 3)),
]


def cell(tried, suffix, folder):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, example, other = tried.build(), tried.inputs(2), tried.inputs(3)
    is_onnx = suffix == ".onnx"
    try:
        shipment = gw.ship(model.eval() if is_onnx else model, example, folder / f"model{suffix}")
    except gw.Unsupported:
        return "refused"
    loaded = gw.load(shipment.path)
    try:
        actual = observe(loaded, other, order=int(not is_onnx))
    except (RuntimeError, AssertionError):
        return "guarded"
    assert_equal(actual, observe(model, other, order=int(not is_onnx)), rtol=1e-3, atol=1e-4)
    return "native" if any(function.backend == "native" for function in shipment.functions) else "yes"


def row(tried, folder):
    # `make test-slow` installs the packages there.
    site.addsitedir(str(Path(sys.prefix, "packages")))
    cells = [cell(tried, suffix, folder) for suffix in (".pt", ".pt2", ".onnx")]
    return f"| {' | '.join([f'{tried.package} {version(tried.package)}', tried.title, *cells])} |\n"


documented = Table(PAGE, HEADER).parts

if __name__ == "__main__":
    Table(PAGE, HEADER).write(row, TRIED)
