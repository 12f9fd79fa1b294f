"""Whole models on CUDA: compiled, shipped, checked and under the doctor."""

import pytest
import torch
from fusing import aten_calls
from on_cuda import cuda, few
from support import Net, Spike, assert_equal, function, observe, rand, run_python

import gradwright as gw

# From eager itself, in the first backward of a process.
pytestmark = pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")


class Spiking(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 16), torch.nn.Linear(16, 3)

    def forward(self, x):
        v, spikes = torch.zeros(x.shape[1], 16, device=x.device), []
        for current in self.first(x):
            v = v + (current - v) / 1.1
            spikes.append(Spike.apply(v - 0.25))
            v = v * (1 - spikes[-1])
        return self.second(torch.stack(spikes))


def operators_in_a_step(model, x):
    model(x).sum().backward()
    return aten_calls(lambda: model(x).sum().backward())


def test_a_spiking_step_is_one_region():
    model = Spiking().to("cuda:0")
    compiled = gw.compile(model, backend="native")
    for steps in (6, 6, 11):
        args = cuda(rand(steps, 5, 4))
        assert_equal(observe(compiled, args), observe(model, args))
    assert operators_in_a_step(compiled, *args).isdisjoint({"aten::gt", "aten::mul", "aten::div", "aten::abs"})
    assert_equal(observe(compiled, args, order=2), observe(model, args, order=2))


def test_auto_leaves_a_model_on_cuda_as_it_is():
    model, (x,) = Spiking().to("cuda:0"), cuda(rand(6, 5, 4))
    compiled = gw.compile(model)
    assert operators_in_a_step(compiled, x) == operators_in_a_step(model, x)


def test_a_tensor_that_a_model_makes_on_the_cpu_stays_there():
    def model(x):
        count = torch.ones(3) * 2 + 1
        return Spike.apply(x * 2 + 1), count, torch.zeros(3, device=count.device)

    compiled, args = gw.compile(model, backend="native"), cuda(rand(8))
    for _ in range(2):
        assert_equal(observe(compiled, args), observe(model, args))


def test_a_compiled_model_follows_its_tensors_to_the_cpu_and_back():
    model = Net()
    compiled = gw.compile(model, backend="native")
    for device in ("cuda:0", "cpu", "cuda:0"):
        model.to(device)
        args = (torch.randn(5, 4).to(device),)
        assert_equal(observe(compiled, args), observe(model, args))


def test_a_file_that_was_shipped_on_the_cpu_runs_its_kernels_on_cuda(tmp_path):
    model, x = Net(), torch.randn(5, 4)
    gw.ship(model, (x,), tmp_path / "net.pt", backend="native")
    loaded, model, (x,) = gw.load(tmp_path / "net.pt").to("cuda:0"), model.to("cuda:0"), cuda(x)
    assert_equal(observe(loaded, (x,)), observe(model, (x,)))
    assert operators_in_a_step(loaded, x).isdisjoint({"aten::gt", "aten::abs"})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("net.pt", "auto"), ("net.pt", "native"), ("net.pt2", "native")])
def test_ship_from_a_gpu(name, backend, tmp_path):
    model, (x,) = Net().to("cuda:0"), cuda(torch.randn(5, 4))
    gw.ship(model, (x,), tmp_path / name, backend=backend)
    model(x).sum().backward()
    torch.save([x, model.first.weight.grad], tmp_path / "expected.pt")
    code = """
        import sys, torch, gradwright as gw
        model, (x, expected) = gw.load(sys.argv[1]), torch.load("expected.pt")
        model(x).sum().backward()
        torch.testing.assert_close(dict(model.named_parameters())["first.weight"].grad, expected)
    """
    run_python(code, name, cwd=tmp_path)


def square(ctx, x):
    ctx.save_for_backward(x)
    return x * x


def right(ctx, grad):
    return 2 * grad * ctx.saved_tensors[0]


def wrong(ctx, grad):
    return 3 * grad * ctx.saved_tensors[0]


def test_check_on_a_gpu():
    (x,) = cuda(rand(6))
    assert gw.check(function(square, right), (x,)).ok
    assert not gw.check(function(square, wrong), (x,)).ok


def test_the_doctor_finds_an_overwritten_tensor():
    layer, (x,) = torch.nn.Linear(4, 4).to("cuda:0"), cuda(torch.randn(5, 4))
    with pytest.raises(RuntimeError, match="inplace"), gw.watch() as report:
        y = layer(x).sigmoid()
        y += 1
        y.sum().backward()
    assert [finding.cause.text for finding in report.findings] == ["y += 1"]


def in_loop(change):
    def model(x, tau):
        v, spikes = torch.zeros_like(x[0]), []
        for current in x:
            v = change(v + current, tau)
            spikes.append(Spike.apply(v - 0.25))
        return torch.stack(spikes), v

    return model


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x + 1).mul_(0.5))
    backward = staticmethod(lambda ctx, grad: grad * torch.tensor(0.5))


NUMBERS = {
    "in place": lambda v, tau: v.mul_(0.3),
    "made here": lambda v, tau: v * torch.tensor(0.3),
    "moved": lambda v, tau: v * torch.tensor(0.3, device=v.device),
    "given": lambda v, tau: v * tau,
    "divisor": lambda v, tau: v / tau,
    "in a Function": lambda v, tau: Halved.apply(v),
}


@pytest.mark.parametrize("name", few(NUMBERS, ["made here", "divisor"]))
def test_a_number_in_a_cpu_tensor_keeps_a_loop_fused(name):
    model = in_loop(NUMBERS[name])
    compiled = gw.compile(model, backend="native")
    for tau in (1.1, 1.1, 1.7):
        args = (*cuda(rand(6, 5, 4)), torch.tensor(tau))
        assert_equal(observe(compiled, args), observe(model, args))
        assert torch.equal(compiled(*args)[1], model(*args)[1])
    assert "aten::gt" not in aten_calls(lambda: compiled(*args))


MIXED = {
    "state that starts on the CPU": lambda x, tau: sum(x * 2 + 1, torch.tensor(0.5)),
    "a gradient for the CPU": lambda x, tau: (x * tau * 2 + 1).tanh(),
    "there and back": lambda x, tau: ((x * 2 + 1).cpu() * 3 + tau).sin().to(x.device) * x + 1,
    "a device with no index": lambda x, tau: (torch.ones(4, device="cuda") * 2 + x).sin() + 1,
    "the device of a number": lambda x, tau: torch.ones(3, device=(tau * 2).device) * 2 + 1,
    "broadcast": lambda x, tau: torch.ones(3, device=torch.broadcast_tensors(tau, x)[0].device),
    "indices": lambda x, tau: (x[torch.tensor([2, 0])] * 2 + 1).sin(),
}


@pytest.mark.parametrize("name", few(MIXED, ["there and back"]))
def test_a_region_with_tensors_on_the_cpu_too(name):
    def model(x, tau):
        return Spike.apply(x * 2 + 1), MIXED[name](x, tau)

    compiled = gw.compile(model, backend="native")
    for _ in range(2):
        args = (*cuda(rand(6, 4)), torch.tensor(1.1, requires_grad=True))
        assert_equal(observe(compiled, args), observe(model, args))
    assert "the whole call: compiled as" in repr(compiled)


def test_a_number_on_the_cpu_that_changes_before_backward():
    (x,), scale, shift = cuda(rand(8)), torch.tensor(2.0), torch.tensor(1.0)
    compiled = gw.compile(lambda x: (x * scale + shift) * x.tanh(), backend="native")
    total = compiled(x).sum()
    shift.fill_(3)
    total.backward(retain_graph=True)
    scale.fill_(5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
