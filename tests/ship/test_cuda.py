import pytest
import torch
from support import Net, Spike, assert_matches, rand

import gradwright as gw

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
both = pytest.mark.parametrize("backend", ["portable", "native"])


def on_gpu(*shape):
    return torch.randn(shape, device="cuda", requires_grad=True)


@both
def test_a_file_from_the_cpu_runs_on_a_gpu(tmp_path, backend):
    model = Net()
    gw.ship(model, rand(2, 4), tmp_path / "model.pt", backend=backend)
    model.cuda()
    assert_matches(gw.load(tmp_path / "model.pt", device="cuda"), model, on_gpu(5, 4))
    assert_matches(gw.load(tmp_path / "model.pt").to("cuda"), model, on_gpu(5, 4))


@both
def test_a_file_from_a_gpu_runs_on_the_cpu(tmp_path, backend):
    model = Net().cuda()
    assert gw.ship(model, on_gpu(2, 4), tmp_path / "model.pt", backend=backend).verified.devices == ("cuda",)
    assert_matches(gw.load(tmp_path / "model.pt", device="cpu"), model.cpu(), rand(5, 4))


@pytest.mark.parametrize(("backend", "served"), [("auto", "eager"), ("native", "native")])
def test_compile(backend, served):
    op = gw.compile(Spike, backend=backend)
    assert_matches(op, Spike.apply, on_gpu(5), order=2)
    assert op.backend == served


def test_the_doctor_names_a_nan_on_a_gpu():
    weight = torch.zeros(3, device="cuda", requires_grad=True)
    with gw.watch() as report:
        weight.square().sqrt().sum().backward()
    assert [(finding.code, finding.cause.text) for finding in report.findings] == [
        ("GW321", "weight.square().sqrt().sum().backward()")
    ]
