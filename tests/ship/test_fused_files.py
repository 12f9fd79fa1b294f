"""A native file has the kernels of a compiled region, with no Python."""

import torch
from support import Spike, assert_matches, rand, run_python
from torch import nn

import gradwright as gw


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.decay = nn.Linear(4, 6), nn.Parameter(torch.tensor(0.8))

    def forward(self, frames, **unused):
        membrane, spikes = frames.new_zeros(frames.shape[1], 6), []
        for frame in frames:
            membrane = membrane * self.decay + self.layer(frame)
            spikes.append(spike := Spike.apply(membrane - 0.5))
            membrane = membrane - spike
        return torch.stack(spikes), membrane


def test_a_loop_over_time_is_one_operator_and_other_calls_still_work(tmp_path):
    model, path = Leaky(), tmp_path / "leaky.pt"
    gw.ship(model, (rand(9, 3, 4),), path, backend="native")
    loaded = gw.load(path)
    for frames in (rand(30, 2, 4), rand(1, 3, 4), torch.randn(5, 1, 4)):
        assert_matches(loaded, model, frames, order=2, rtol=1e-4, atol=1e-5)
    assert_matches(loaded.double(), model.double(), rand(5, 2, 4, dtype=torch.float64))
    code = """
        import glob, sys, torch
        libraries = glob.glob(sys.argv[1].removesuffix(".pt") + "*.ops/*.so")
        for library in sorted(libraries, key=lambda name: "runtime" not in name):
            torch.ops.load_library(library)
        model, frames = torch.jit.load(sys.argv[1]), torch.randn(30, 2, 4, requires_grad=True)
        with torch.profiler.profile() as profile:
            model(frames)[0].sum().backward()
        print({event.key: event.count for event in profile.key_averages()}["aten::addmm"])
    """
    assert run_python(code, path, without_gradwright=True).split() == ["1"]
