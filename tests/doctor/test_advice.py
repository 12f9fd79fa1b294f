"""A line that the doctor offers must end the trouble and change nothing else about what trains."""

import ast
import contextlib
import importlib
import linecache
import re
import runpy
import sys
import textwrap

import pytest
import torch

import gradwright as gw

EDIT = re.compile(r"(Replace|Add after) (\w+\.py):(\d+)(?: with)?:\n    (.*)")
HEAD = "import torch\nfrom torch import nn\n\ntorch.manual_seed(0)\n"

# Unrolls `net` in time. CURE is where the right fix goes.
UNROLLED = """
grads = []
for _ in range(3):
    frames = torch.randn(4, 6, 5, requires_grad=True)
    outputs = [net(frame) for frame in frames]
    outputs[-1].square().mean().backward()
    CURE
    grads.append(frames.grad)
"""
NEURON = """
class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.__dict__["memory"] = {"v": 0.0}

    def __getattr__(self, name):
        return vars(self)["memory"][name] if name == "v" else super().__getattr__(name)

    def __setattr__(self, name, value):
        if name == "v":
            self.memory[name] = value
        else:
            super().__setattr__(name, value)

    def forward(self, drive):
        self.v = 0.8 * self.v + drive
        return self.v.tanh()
"""
RESET = """
    def reset(self):
        for name in self.memory:
            self.memory[name] = 0.0
"""
PROPERTY = """
class Neuron(nn.Module):
    _v = 0.0

    @property
    def v(self):
        return self._v

    @v.setter
    def v(self, value):
        self._v = value

    def forward(self, drive):
        self.v = 0.8 * self.v + drive
        return self.v.tanh()
"""
HELPER = """
class Neuron(nn.Module):
    v = 0.0

    def keep(self, value):
        self.v = value

    def forward(self, drive):
        new = 0.8 * self.v + drive
        self.keep(new)
        return new.tanh()
"""
WEIGHTS_TOO = """
    def reset(self):
        self.v = 0.0
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
"""
IN_PLACE = """
class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.v = torch.zeros(6, 5)

    def forward(self, drive):
        self.v.add_(drive.tanh())
        return 2 * self.v
"""


def network(layers=1, neuron="Neuron()"):
    return f"\nnet = nn.Sequential(*[m for _ in range({layers}) for m in (nn.Linear(5, 5), {neuron})])\n"


def execute(folder, text):
    path = folder / "train.py"
    path.write_text(HEAD + text)
    linecache.checkcache()
    return runpy.run_path(str(path), run_name="__main__")


def first_finding(folder, text):
    with contextlib.suppress(RuntimeError), gw.watch() as report:
        execute(folder, text)
    assert not [finding for finding in report.findings if finding.kind == "doctor"], report
    return report.findings[0]


def edited(text, finding):
    how, file, number, code = EDIT.search(finding.help).groups()
    assert file == "train.py"
    line = int(number) - HEAD.count("\n")
    node = next(n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.stmt) and n.lineno == line)
    lines = text.split("\n")
    lines[line - 1 if how == "Replace" else node.end_lineno : node.end_lineno] = [" " * node.col_offset + code]
    return "\n".join(lines)


def assert_cured_as_by(folder, text, cure):
    """The doctor's line gives the same gradients as `cure` does."""
    expected = execute(folder, text.replace("CURE", cure))["grads"]
    finding = first_finding(folder, text := text.replace("CURE", "pass"))
    found = execute(folder, edited(text, finding))["grads"]
    assert all(grad[0].any() for grad in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    return finding


@pytest.mark.parametrize("neuron", [NEURON, PROPERTY, HELPER, HELPER + WEIGHTS_TOO, IN_PLACE])
def test_state_is_detached_in_the_loop(neuron, tmp_path):
    assert_cured_as_by(tmp_path, neuron + network(2) + UNROLLED, "for m in net[1::2]: m.v = m.v.detach()")


@pytest.mark.parametrize("layers", [1, 2, 6])
def test_an_objects_own_reset_is_preferred(layers, tmp_path):
    text = NEURON + RESET + network(layers) + UNROLLED
    assert "Neuron's own reset()" in assert_cured_as_by(tmp_path, text, "for m in net[1::2]: m.reset()").help


def test_state_that_is_reset_for_each_sequence_keeps_its_values(tmp_path):
    loop = "for _ in range(2):\n    net[1].reset()" + textwrap.indent(UNROLLED, "    ")
    assert_cured_as_by(tmp_path, NEURON + RESET + network() + loop, "net[1].v = net[1].v.detach()")


def test_a_running_statistic_is_not_reset(tmp_path):
    statistic = HELPER.replace("+ drive", "+ drive.mean(0)") + "\n    def reset(self):\n        self.v = 0.0\n"
    assert_cured_as_by(tmp_path, statistic + network() + UNROLLED, "net[1].v = net[1].v.detach()")


def test_a_package_that_is_installed_in_any_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "target" / "neurons-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "target" / "neurons-1.0.dist-info" / "RECORD").write_text("neurons.py,,\n")
    (tmp_path / "target" / "neurons.py").write_text(HEAD + NEURON + RESET)
    monkeypatch.syspath_prepend(tmp_path / "target")
    try:
        text = "from neurons import Neuron\n" + network(2) + UNROLLED
        finding = assert_cured_as_by(tmp_path, text, "for m in net[1::2]: m.reset()")
    finally:
        sys.modules.pop("neurons", None)
    assert finding.cause.file.endswith("train.py")


@pytest.mark.slow
def test_snntorch(tmp_path):
    importlib.import_module("snntorch")
    text = "import snntorch\n" + network(2, "snntorch.Leaky(0.9, threshold=0.1, init_hidden=True)") + UNROLLED
    assert_cured_as_by(tmp_path, text, "for m in net[1::2]: m.reset_mem()")


def test_a_variable_of_the_time_loop(tmp_path):
    text = """
cell, state, grads = nn.GRUCell(5, 5), torch.zeros(6, 5), []
for _ in range(3):
    frames = torch.randn(4, 6, 5, requires_grad=True)
    for frame in frames:
        new = cell(frame, state)
        state = new
    state.sum().backward(retain_graph=False)
    CURE
    grads.append(frames.grad)
"""
    assert_cured_as_by(tmp_path, text, "state = state.detach()")


def test_state_that_a_second_loss_needs_too(tmp_path):
    text = """
cell, state, grads = nn.GRUCell(5, 5), torch.zeros(6, 5), []
head = nn.Linear(5, 1)
for _ in range(3):
    frames = torch.randn(4, 6, 5, requires_grad=True)
    for frame in frames:
        state = cell(frame, state)
    state.square().sum().backward(retain_graph=True)
    head(state).sum().backward()
    CURE
    grads.append(frames.grad)
"""
    assert_cured_as_by(tmp_path, text, "state = state.detach()")


NO_LINE = {
    "state whose gradient is logged": """
cell, state = nn.GRUCell(5, 5), torch.zeros(6, 5)
for _ in range(3):
    for frame in torch.randn(4, 6, 5):
        state = cell(frame, state)
    state.retain_grad()
    state.sum().backward()
    size = state.grad.norm()
""",
    "a leak in evaluation, on a line that training needs": """
class Net(nn.Linear):
    def forward(self, x):
        self.outputs.append(super().forward(x).tanh())
        return self.outputs[-1]


net = Net(64, 64)
net.outputs = []
for _ in range(80):
    net(torch.randn(64, 64))
""",
    "a trunk that both losses train": """
trunk, left, right = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1), nn.Linear(4, 1)
left_opt, rest_opt = torch.optim.SGD(left.parameters()), torch.optim.SGD([*trunk.parameters(), *right.parameters()])
features = trunk(torch.randn(8, 4))
left(features).sum().backward()
left_opt.step()
right(features).sum().backward()
rest_opt.step()
""",
    "one optimizer for two losses": """
trunk, left, right = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.SGD(nn.ModuleList([trunk, left, right]).parameters())
features = trunk(torch.randn(8, 4))
left(features).sum().backward()
opt.step()
right(features).sum().backward()
opt.step()
""",
    "a write that the caller counts on": """
def double(values):
    values *= 2


hidden = nn.Linear(4, 4)(torch.randn(4)).tanh()
double(hidden)
hidden.sum().backward()
""",
    "a write that a later line reads": """
hidden = nn.Linear(4, 4)(torch.randn(4)).tanh()
total = hidden.mul_(2).sum()
(total + hidden.sum()).backward()
""",
    "a layer that is called for its write": """
act = nn.LeakyReLU(0.2, inplace=True)
hidden = nn.Linear(4, 4)(torch.randn(4)).tanh()
act(hidden)
hidden.sum().backward()
""",
    "a whole power of signed values": """
weight = torch.tensor([-1.0, 0.0, 2.0], requires_grad=True)
weight.pow(-2).sum().backward()
""",
    "a forward with a keyword": """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor=1):
        return x * factor


Scale.forward(None, torch.ones(2, requires_grad=True), factor=3).sum().backward()
""",
}


@pytest.mark.parametrize("case", NO_LINE)
def test_no_line_is_offered_where_it_would_change_the_training(case, tmp_path):
    finding = first_finding(tmp_path, NO_LINE[case])
    assert finding.severity != "note" and finding.help and not EDIT.search(finding.help), finding
