import contextlib
import gc
import sys
import threading
import traceback
import weakref

import pytest
import torch
from support import Spike, function, rand
from torch.autograd.function import BackwardCFunction, FunctionMeta
from torch.utils.checkpoint import checkpoint

from gradwright._contract.kept import kept_tensors, stored_at
from gradwright._contract.legacy import legacy
from gradwright._contract.observe import observing

spike = Spike.apply


class Recorder:
    def __init__(self, wanted=True):
        self.wanted, self.findings, self.calls = wanted, [], []

    def wants(self, function):
        return self.wanted

    def found(self, finding):
        self.findings.append(finding)

    def forward_ended(self, call):
        self.calls.append((call.function.__name__, len(call.args), len(call.outputs)))

    def guarded(self):
        return contextlib.nullcontext()

    def seen(self):
        return [(finding.code, finding.cause.text) for finding in self.findings]


@pytest.fixture
def heard():
    with observing(recorder := Recorder()):
        yield recorder


class Modern(torch.autograd.Function):
    @staticmethod
    def forward(x, gain=2.0):
        return (x * gain).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.gain = inputs[1]
        ctx.y = output

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.y * ctx.gain, None


def test_sees_aliases_and_leaves_everything_as_found():
    before = [dict(vars(cls)) for cls in (Spike, BackwardCFunction, FunctionMeta)]
    x = rand(5)
    expected = torch.autograd.grad(spike(x).sum(), x)
    with observing(recorder := Recorder()):
        assert torch.equal(torch.autograd.grad(spike(x).sum(), x)[0], expected[0])
        assert dict(vars(Spike)) == before[0]
    assert recorder.calls == [("Spike", 1, 1)] and not recorder.findings
    assert [dict(vars(cls)) for cls in (Spike, BackwardCFunction, FunctionMeta)] == before


def test_setup_context(heard):
    Modern.apply(rand(3))
    assert heard.calls == [("Modern", 2, 1)] and heard.seen() == [("GW201", "ctx.y = output")]


def test_no_rule_applies_outside_a_graph(heard):
    with torch.no_grad():
        Modern.apply(rand(3))
    assert heard.calls and not heard.findings


def test_only_the_innermost_listens(heard):
    with observing(inner := Recorder()):
        spike(rand(2))
    assert len(inner.calls) == 1 and not heard.calls
    spike(rand(2))
    assert len(heard.calls) == 1


def test_threads(heard):
    def work():
        for _ in range(200):
            spike(rand(2)).sum().backward()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert heard.calls == [("Spike", 1, 1)] * 600 and not heard.findings


def test_keeps_nothing_alive(heard):
    gc.disable()
    try:
        hidden = rand(3) * 2
        out = spike(hidden)
        out.sum().backward(retain_graph=True)
        references = [weakref.ref(value) for value in (hidden, out, out.grad_fn)]
        del hidden, out
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a bare raise restores the traceback")
@pytest.mark.parametrize("fn", [function(lambda ctx, x: 1 / 0), function(lambda ctx, x: x * 2, lambda ctx, g: 1 / 0)])
def test_our_frames_are_not_in_tracebacks(heard, fn):
    with pytest.raises(ZeroDivisionError) as caught:
        fn.apply(rand(2)).sum().backward()
    assert not [frame for frame in traceback.extract_tb(caught.tb) if "_contract" in frame.filename]


def test_under_torch_func_only_the_plain_call_at_the_bottom_is_seen(heard):
    x = torch.randn(3)
    torch.testing.assert_close(torch.func.grad(lambda x: Modern.apply(x).sum())(x), 2 * (2 * x).exp())
    assert len(heard.calls) == 1 and not heard.findings


@pytest.mark.filterwarnings("ignore")
def test_stays_out_of_tracing_and_the_compiler(heard):
    def broken_graph(x):
        torch._dynamo.graph_break()
        return untraceable.apply(x.sin()).cos()

    untraceable = function(lambda ctx, x: x * len(x.tolist()), lambda ctx, grad: grad * 3)
    x, graphs = rand(3), []
    torch.jit.trace(lambda x: spike(x), x, check_trace=False)
    torch.compile(broken_graph, backend=lambda graph, _: graphs.append(graph) or graph)(x).sum().backward()
    torch.testing.assert_close(x.grad, -(3 * x.sin()).sin() * 3 * x.cos())
    assert graphs and not heard.calls and not heard.findings


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(heard, reentrant):
    checkpoint(lambda x: spike(x * 2).sin(), rand(4), use_reentrant=reentrant).sum().backward()
    assert {call[0] for call in heard.calls} == {"Spike"} and not heard.findings


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        y = x.exp()
        ctx.state = {"other": 1}
        if how == "nested":
            ctx.state["kept"] = [y]
        elif how == "view":
            ctx.flat = y.view(-1)
        elif how == "closure":
            ctx.slope = lambda: y
        elif how == "detached":
            ctx.y = y.detach()
        elif how == "input":
            ctx.row = x[0]
        elif how == "array":
            ctx.array = x.detach().numpy()[0]
        return y


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("nested", [("GW201", 'ctx.state["kept"] = [y]')]),
        ("view", [("GW201", "ctx.flat = y.view(-1)")]),
        ("closure", [("GW201", "ctx.slope = lambda: y")]),
        ("detached", []),
        ("array", [("GW202", "ctx.array = x.detach().numpy()[0]")]),
        ("input", [("GW202", "ctx.row = x[0]")]),
    ],
)
def test_kept_tensors(heard, how, expected):
    Keeps.apply(rand(2, 2), how)
    assert heard.seen() == expected


def test_names_of_kept_tensors():
    ctx = Keeps.apply(rand(2), "nested").grad_fn
    assert [name for name, _ in kept_tensors(ctx)] == ["ctx.state['kept'][0]"]
    assert stored_at(Keeps, "ctx.state['kept'][0]").text == 'ctx.state["kept"] = [y]'


def double(tensor):
    tensor.mul_(2)


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, buffer, what):
        ctx.what, ctx.slope = what, torch.ones_like(x).add_(1)
        ctx.save_for_backward(x + 1)
        buffer.add_(1)
        if what == "input":
            double(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        scratch = grad.clone().mul_(2)
        if ctx.what == "gradient":
            grad[0] = 0
        if ctx.what == "kept":
            ctx.slope *= 2
        if ctx.what == "saved":
            torch.neg(scratch, out=ctx.saved_tensors[0])
        return scratch, None, None


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("nothing", []),
        ("input", [("GW204", "tensor.mul_(2)")]),
        ("gradient", [("GW205", "grad[0] = 0")]),
        ("kept", [("GW206", "ctx.slope *= 2")]),
        ("saved", [("GW206", "torch.neg(scratch, out=ctx.saved_tensors[0])")]),
    ],
)
def test_writes(heard, what, expected):
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        Overwrites.apply(rand(3).clone(), torch.zeros(1), what).backward(torch.ones(3))
        assert sys.gettrace() is None
    finally:
        sys.settrace(tracer)
    assert heard.seen() == expected


def test_a_write_behind_the_version_counter(heard):
    def forward(ctx, x):
        x.detach().numpy()[:] *= 2
        return x + 1

    function(forward).apply(rand(3).clone())
    assert heard.seen() == [("GW204", "x.detach().numpy()[:] *= 2")]


CACHE = {}


class Shares(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Shares.calls += 1
        Shares.constant = torch.ones(3)
        Shares.for_debugging = x.sum()
        CACHE["slope"] = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        assert Shares.calls
        return grad * Shares.constant * CACHE["slope"]


def test_shared_state_is_a_fault_only_once_it_is_replaced(heard):
    for _ in range(2):
        Shares.apply(rand(3)).sum().backward()
    x = rand(3)
    (Shares.apply(x) + Shares.apply(x)).sum().backward()
    assert not heard.findings
    (Shares.apply(rand(3)) + Shares.apply(rand(3))).sum().backward()
    assert heard.seen() == [("GW208", 'CACHE["slope"] = x.cos()')]


class Returns(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        ctx.how = how
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        flat = grad.reshape(-1)
        if ctx.how == "few":
            return grad
        if ctx.how == "list":
            return [grad, None]
        if ctx.how == "extra None":
            return grad, None, None
        if ctx.how == "broadcast":
            return grad.expand(4, 2, 3), None
        if ctx.how == "for a string":
            return grad, grad
        return flat, None


@pytest.mark.parametrize(
    ("how", "code", "line"),
    [
        ("few", "GW209", "return grad"),
        ("list", "GW209", "return [grad, None]"),
        ("for a string", "GW209", "return grad, grad"),
        ("flat", "GW210", "return flat, None"),
    ],
)
@pytest.mark.parametrize("wanted", [True, False])
def test_what_torch_rejects_is_found_first(how, code, line, wanted):
    with observing(recorder := Recorder(wanted)), pytest.raises(RuntimeError):
        Returns.apply(rand(2, 3), how).sum().backward()
    assert [finding.code for finding in recorder.findings] == [code]
    if wanted and sys.gettrace() is None:
        assert recorder.findings[0].cause.text == line


@pytest.mark.parametrize("how", ["extra None", "broadcast"])
def test_what_torch_accepts_is_no_fault(heard, how):
    Returns.apply(rand(2, 3), how).sum().backward()
    assert not heard.findings


def test_outputs_that_carry_no_gradient(heard):
    def forward(ctx, x):
        return x > 0

    def nothing(ctx, grad):
        return None

    function(forward, nothing).apply(rand(2))
    assert not heard.findings
    function(forward).apply(rand(2))
    assert heard.seen() == [("GW212", "return x > 0")]


def test_legacy():
    class Old(torch.autograd.Function):
        def forward(self, x):
            return x

    assert legacy(Old).cause.text == "def forward(self, x):" and legacy(Spike) is None
