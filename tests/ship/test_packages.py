"""Other people's networks, unchanged: each file is used in a fresh process, and gives eager's numbers."""

import inspect

import package_models
import pytest
import torch
from support import assert_equal, run_python

import gradwright as gw


def train(model, batches, reset):
    """The losses of a few steps, and then the results in evaluation mode. Each batch is a list of inputs."""
    optimiser, seen = torch.optim.SGD(model.parameters(), lr=0.05), []
    for batch in batches:
        reset()
        outputs = [model(x) for x in batch]
        loss = sum((part - 0.5).square().mean() for output in outputs for part in output)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        seen.append(loss.detach())
    model.eval()
    reset()
    with torch.no_grad():
        return seen, [model(x) for x in batches[0]], [parameter.detach() for parameter in model.parameters()]


def trained_elsewhere(path, batches):
    torch.save(batches, path.with_name("batches"))
    code = f"""import sys, torch\n{inspect.getsource(train)}
sys.modules["snntorch"] = sys.modules["brevitas"] = None
model = torch.jit.load("model.pt")
torch.save(train(model, torch.load("batches"), getattr(model, "reset_state", lambda: None)), "results")"""
    run_python(code, cwd=path.parent, without_gradwright=True)
    return torch.load(path.with_name("results"))


def reset_neurons(model):
    for module in model.modules():
        getattr(module, "reset_mem", lambda: None)()


@pytest.mark.parametrize("build", package_models.SPIKING)
def test_a_spiking_network_trains_and_streams_at_other_sizes(build, tmp_path):
    model, (x,) = build()
    shipment = gw.ship(model, x, tmp_path / "model.pt")
    assert (shipment.method, shipment.verified.guarded) == ("traced", ())
    if build in package_models.STEPPED:
        batches = [list(torch.randn(5, size, *x.shape[1:]) * 3) for size in (4, 4, 7, 1)]
    else:
        batches = [[torch.randn(steps, size, 6) * 3] for steps, size in ((5, 4), (5, 4), (9, 2), (1, 3))]
    before = [parameter.detach().clone() for parameter in model.parameters()]
    expected = train(model, batches, lambda: reset_neurons(model))
    assert not any(map(torch.equal, before, model.parameters()))
    assert_equal(trained_elsewhere(tmp_path / "model.pt", batches), expected)


@pytest.mark.parametrize(
    "build",
    [package_models.quantised, pytest.param(package_models.quantised_with_quant_tensors, marks=pytest.mark.slow)],
)
def test_a_quantised_network_trains_through_the_end_of_its_statistics(build, tmp_path):
    model, (x,) = build()
    gw.save(gw.script(model, x), tmp_path / "model.pt")
    batches = [[torch.randn(size, 1, 6, 6)] for size in (4, 4, 3, 4, 5, 4)]
    assert_equal(trained_elsewhere(tmp_path / "model.pt", batches), train(model, batches, lambda: None))
