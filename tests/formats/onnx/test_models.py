"""Whole models: forces, spiking networks and quantised ones."""

import copy

import package_models
import pytest
import torch
from onnx_support import assert_like_eager, named_nodes, runner
from support import rand


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.log1p(torch.exp(x))

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.sigmoid(ctx.saved_tensors[0])


class Energy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(1, 8).double(), torch.nn.Linear(8, 1).double()

    def forward(self, positions):
        gaps = positions[:, None] - positions[None]
        pairs = gaps[~torch.eye(positions.size(0), dtype=torch.bool)].norm(dim=-1, keepdim=True)
        return self.second(Softplus.apply(self.first(pairs[pairs[:, 0] < 2.5]))).sum()


class Forces(Energy):
    def forward(self, positions):
        energy = super().forward(positions.requires_grad_())
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


@pytest.mark.parametrize(("kind", "vjp"), [(Forces, False), (Energy, True), (Forces, True)])
def test_forces_for_any_number_of_atoms(ship, kind, vjp):
    model = kind()
    run = runner(ship(model, rand(5, 3, dtype=torch.float64), vjp=vjp).path)
    for atoms in (1, 2, 3, 17):
        assert_like_eager(run, model, rand(atoms, 3, dtype=torch.float64), vjp=vjp)


STATE = {
    package_models.leaky_stepped: ["2.mem", "5.mem"],
    package_models.recurrent_stepped: ["1.spk", "1.mem", "3.syn", "3.mem"],
}


@pytest.mark.parametrize("build", STATE)
def test_a_spiking_network_streams_resets_and_takes_another_batch(ship, build):
    model, (example,) = build()
    untouched = copy.deepcopy(model)
    path = ship(model, example, state=STATE[build]).path
    run = runner(path)
    assert len(named_nodes(path)) >= 2
    for batch in (4, 4, 7, 1):
        fresh, frames = copy.deepcopy(untouched), torch.randn(6, batch, *example.shape[1:]) * 3
        with torch.no_grad():
            expected = [[y.clone() for y in fresh(frame)] for frame in frames]
        state = [torch.zeros_like(fresh.get_buffer(name)) for name in STATE[build]]
        for frame, wanted in zip(frames, expected, strict=True):
            results = run(frame, *state)
            state = results[len(wanted) :]
            torch.testing.assert_close(results[: len(wanted)], wanted)
        assert all(tensor.any() for tensor in state[-1:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [package_models.quantised, pytest.param(package_models.quantised_with_quant_tensors, marks=pytest.mark.slow)],
)
def test_a_quantised_network(ship, build):
    model, (example,) = build()
    for _ in range(5):
        model(torch.randn_like(example))
    model.eval()
    path = ship(model, example.requires_grad_(), vjp=True).path
    assert "RoundSteFn" in {node.op_type for node in named_nodes(path)}
    assert_like_eager(runner(path), model, rand(7, 1, 6, 6), vjp=True)
