"""Gradients for engines with no autograd."""

import pytest
import torch
from exported_support import assert_exports, exported, reloaded
from support import Clip, Net, Spike, assert_equal, rand, run_python
from torch import nn

import gradwright as gw


def pulled_back(model, args, cotangents):
    outputs = model(*args)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    floats = [output for output in outputs if output.is_floating_point()]
    return (*outputs, *torch.autograd.grad(floats, [arg for arg in args if arg.requires_grad], cotangents))


def test_the_file_takes_cotangents_and_returns_gradients():
    def model(a, frozen, b):
        return Clip.apply(a * b), a.argmax(), Spike.apply(b + frozen).sum()

    program = gw.export(model, (rand(3), torch.randn(3), rand(3)), vjp=True)
    args, cotangents = (rand(6), torch.randn(6), rand(6)), (torch.randn(6), torch.randn(()))
    with torch.inference_mode():
        results = reloaded(program)(*args, *cotangents)
    assert_equal(results, pulled_back(model, args, cotangents))


def test_its_results_carry_no_gradient_that_would_be_forward_s():
    results = exported(Net(), rand(2, 4), vjp=True)(rand(2, 4), rand(2, 3))
    assert [result.requires_grad for result in results] == [False, False]


def test_a_cotangent_of_another_shape_raises():
    with pytest.raises(AssertionError, match="Guard failed"):
        exported(Net(), rand(2, 4), vjp=True)(rand(5, 4), torch.ones(1, 3))


@pytest.mark.slow
def test_aot_inductor_gives_eager_s_gradients(tmp_path):
    model = nn.Sequential(Net(Spike), nn.Linear(3, 4), Net(Clip))
    gw.ship(model, rand(2, 4), tmp_path / "model.pt2", vjp=True)
    x, cotangent = rand(9, 4), torch.randn(9, 3)
    torch.save((x.detach(), cotangent), tmp_path / "inputs")
    code = """
    import torch
    quick = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    program = torch.export.load("model.pt2")
    package = torch._inductor.aoti_compile_and_package(program, package_path="compiled.pt2", inductor_configs=quick)
    torch.save(torch._inductor.aoti_load_package(package)(*torch.load("inputs")), "results")
    """
    run_python(code, cwd=tmp_path, without_gradwright=True)
    assert_equal(tuple(torch.load(tmp_path / "results")), pulled_back(model, (x,), cotangent))


class Soft(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * (1.5 - y * y) * x.cos()


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(1, 8), nn.Linear(8, 1)

    def forward(self, positions):
        positions.requires_grad_()
        distances = ((positions[:, None] - positions[None]).square().sum(-1, keepdim=True) + 1).sqrt()
        energy = self.second(Soft.apply(self.first(distances)).sigmoid()).sum()
        return energy, -torch.autograd.grad(energy, positions, create_graph=True)[0]


@pytest.mark.parametrize("backend", ["portable", "native"])
def test_forces_for_any_number_of_atoms_and_their_gradients(backend):
    assert_exports(Potential(), (rand(5, 3),), (rand(9, 3),), (rand(1, 3),), backend=backend)


def test_forces_need_no_autograd_where_the_file_runs():
    model, positions = Potential(), torch.randn(7, 3)
    with torch.inference_mode():
        results = exported(model, torch.randn(5, 3))(positions)
    assert_equal(results, model(positions))


def test_a_singular_matrix_raises(tmp_path):
    gw.ship(lambda x: torch.linalg.inv(x), torch.eye(3).requires_grad_(), tmp_path / "model.pt2", vjp=True)
    run = torch.export.load(tmp_path / "model.pt2").module()
    assert run(torch.eye(2) * 2, torch.eye(2))[1].tolist() == [[-0.25, 0], [0, -0.25]]
    with pytest.raises(RuntimeError, match="singular"):
        run(torch.ones(2, 2), torch.eye(2))


def test_the_backward_of_solve_is_the_one_that_later_releases_need():
    """Torch 2.10 factors the transpose of a contiguous matrix, and its backward then asks for no adjoint."""
    a, b = (rand(3, 3) + torch.eye(3) * 4).detach().requires_grad_(), torch.randn(3, 2)
    program = gw.export(lambda a, b: torch.linalg.solve(a, b), (a, b), vjp=True)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linalg_lu_solve.default)
    assert node.kwargs["adjoint"]
    assert_equal(program.module()(a, b, b)[1], torch.autograd.grad(torch.linalg.solve(a, b), a, b)[0])
