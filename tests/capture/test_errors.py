"""Where eager raises, a file returns no number. Where eager would run a handler, the file names its assumption."""

import contextlib
import math
import warnings

import pytest
import torch
from support import capture, function, rand, recorded, run_python

import gradwright as gw

GOOD = torch.tensor([[2.0, 0.5], [0.5, 3.0]])
SINGULAR = torch.tensor([[0.0, 0.0], [0.0, 9.0]])
NAMED = "assuming that no error inside `try` or `with` needs its handler"


def cholesky_as_a_test(a):
    try:
        torch.linalg.cholesky(a)
        ok = True
    except RuntimeError:
        ok = False
    return a * 2 if ok else a * 3


def suppressed_lookup(a):
    scale = 3.0
    with contextlib.suppress(IndexError):
        a[0][a[1].long() // 2]
        scale = 2.0
    return a * scale


def handled_division(a):
    try:
        scale = 1 / a[0, 0].item()
    except ZeroDivisionError:
        scale = 5.0
    return a * scale


def caught_statement(a):
    try:
        if a[0, 0] == 0:
            raise KeyError("empty")
    except KeyError:
        return a * 3
    return a * 2


def returns_from_finally(a):
    result = a * 3
    try:
        result = torch.linalg.inv(a)
    finally:
        return result  # noqa: B012


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except RuntimeError:
        return


def in_a_manager(a):
    with forgiving():
        return a + torch.div(a[1].long(), a[0, 0].long(), rounding_mode="floor")
    return a * 3


def left_to_python(a):
    match a.dim():
        case 2:
            return cholesky_as_a_test(a)


def division_left_to_python(a):
    match a.dim():
        case 2:
            return handled_division(a)


HANDLED = [cholesky_as_a_test, suppressed_lookup, handled_division, caught_statement, returns_from_finally]
HANDLED += [in_a_manager, left_to_python, division_left_to_python]


def unused_cholesky(a):
    torch.linalg.cholesky(a)
    return a * 2


def unused_lookup(a):
    _ = a[0].index_select(0, a[1].long() // 2)
    return a * 2


def unused_division(a):
    _ = 1 / float(a[0, 0])
    return a * 2


def unused_logarithm(a):
    math.log(float(a[0, 0]))
    return a * 2


def only_its_shape_is_used(a):
    return a * torch.ones_like(a[0].gather(0, a[1].long() // 2))


UNUSED = [unused_cholesky, unused_lookup, unused_division, unused_logarithm, only_its_shape_is_used]


def in_function(model):
    fn = function(lambda ctx, a: model(a))
    return lambda a: fn.apply(a)


def onnx(model, folder):
    gw.ship(model, GOOD, folder / "model.onnx")
    return gw.load(folder / "model.onnx")


TARGETS = {
    "script": lambda model, folder: gw.script(model, GOOD),
    "portable": lambda model, folder: gw.script(in_function(model), GOOD, backend="portable"),
    "native": lambda model, folder: recorded(function(lambda ctx, a: model(a)), "native", GOOD),
    "exported": lambda model, folder: gw.export(model, GOOD).run_decompositions().module(),
    "exported function": lambda model, folder: gw.export(in_function(model), GOOD).module(),
    "onnx": onnx,
}
QUICK = ("script", "portable")
targets = pytest.mark.parametrize(
    "target", [pytest.param(t, marks=[] if t in QUICK else pytest.mark.slow) for t in TARGETS]
)


def converted(target, model, folder):
    """None if the format has no such operator."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            call = TARGETS[target](model, folder)
    except gw.Unsupported as refusal:
        assert target == "onnx" and "linalg" in str(refusal)
        return None
    for _ in range(3):
        torch.testing.assert_close(call(GOOD), model(GOOD))
    return call


@targets
@pytest.mark.parametrize("model", HANDLED)
def test_a_handler_that_is_left_out_is_guarded(model, target, tmp_path):
    model(SINGULAR)
    if call := converted(target, model, tmp_path):
        # ONNX Runtime may run a division, or the check of its divisor, before this guard.
        with pytest.raises(Exception, match=f"{NAMED}|running Div node|divided by zero"):
            call(SINGULAR)


@targets
@pytest.mark.parametrize("model", UNUSED)
def test_an_unused_operation_still_raises(model, target, tmp_path):
    call = converted(target, model, tmp_path)
    for each in filter(None, (model, call)):
        with pytest.raises(Exception):  # noqa: B017
            each(SINGULAR)


def probes_a_shape(x):
    try:
        x.narrow(0, 0, 5)
    except RuntimeError:
        return x * 3
    return x * 2


def test_a_saved_file_names_the_assumption_in_any_error(tmp_path):
    shipment = gw.ship(probes_a_shape, torch.ones(6), tmp_path / "model.pt")
    assert any("needs its handler" in assumption for assumption in shipment.assumptions)
    code = """
        import sys, torch
        model = torch.jit.load(sys.argv[1])
        print([model(torch.ones(9))[0].item() for _ in range(3)])
        try:
            model(torch.ones(4))
        except RuntimeError as error:
            print(error)
    """
    output = run_python(code, tmp_path / "model.pt", without_gradwright=True)
    assert "[2.0, 2.0, 2.0]" in output and NAMED in output


def test_a_statement_that_tests_a_shape_is_kept():
    def model(x):
        x.view(-1, 3)
        return x * 2

    with pytest.raises(RuntimeError, match="invalid for input of size 4"):
        gw.script(model, torch.ones(6))(torch.ones(4))


@pytest.mark.parametrize("model", [cholesky_as_a_test, suppressed_lookup, returns_from_finally, left_to_python])
def test_an_example_that_takes_the_handler_of_an_operator_is_refused(model):
    with pytest.raises(gw.Unsupported, match="recovers from an error"):
        capture(function(lambda ctx, a: model(a)), SINGULAR)


@pytest.mark.parametrize("model", [handled_division, caught_statement])
def test_an_example_that_takes_a_handler_for_a_known_reason_is_guarded(model):
    apply = recorded(function(lambda ctx, a: model(a)), "interpreter", SINGULAR)
    torch.testing.assert_close(apply(SINGULAR * 2), model(SINGULAR * 2))
    with pytest.raises(RuntimeError, match="assuming that"):
        apply(GOOD)


@pytest.mark.filterwarnings("ignore:gradwright runs")
@pytest.mark.parametrize("model", [cholesky_as_a_test, suppressed_lookup, left_to_python])
def test_a_compiled_function_gives_eagers_result(model):
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.clone()

    in_backward = gw.compile(function(forward, lambda ctx, grad: grad * model(ctx.saved_tensors[0])))
    in_forward = gw.compile(function(lambda ctx, a: model(a)))
    for a in (GOOD, SINGULAR):
        leaf = a.clone().requires_grad_()
        torch.testing.assert_close(in_forward(a), model(a))
        torch.testing.assert_close(torch.autograd.grad(in_backward(leaf).sum(), leaf)[0], model(a))


def test_harmless_handlers_assume_nothing():
    def forward(ctx, x):
        try:
            from math import no_such_function as scale
        except ImportError:
            scale = math.sqrt
        try:
            y = x * {"gain": 2}["gain"] / scale(x.size(0))
        except (KeyError, AttributeError):
            y = x
        try:
            return y.view(-1)
        except RuntimeError as error:
            raise ValueError("not contiguous") from error
        finally:
            del y

    assert capture(function(forward), rand(3)).programs[0].assumptions == []


class Auxiliary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2.0

    def forward(self, x, index):
        picked = x.index_select(0, index)
        return picked * self.gain if self.training else x * self.gain


def test_a_model_that_reads_a_result_in_one_mode_is_still_scripted():
    converted = gw.script(Auxiliary().eval(), (torch.ones(3), torch.tensor([1])))
    converted.gain = 5.0
    assert converted(torch.ones(3), torch.tensor([1])).tolist() == [5, 5, 5]
