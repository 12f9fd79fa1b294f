"""Source as people save it, or don't. Each form works, or gets a message that names the cause."""

import importlib
import io
import os
import py_compile
import subprocess
import sys
import textwrap
import zipfile

import pytest
import torch
from support import assert_matches, rand, run_python

import gradwright as gw

SOURCE = '''import torch
from torch import nn


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value * 2 if value.max() < 100 else value * 3

    @staticmethod
    def backward(ctx, grad):
        (value,) = ctx.saved_tensors
        return grad * value.cos()


class Net(nn.Module):
    def forward(self, value):
        """Text."""
        # é
        hidden = Scale.apply(value)
        if value.sum() > 5000:
            hidden = hidden + 1
        return hidden


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.result = value.exp()
        return ctx.result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.result


class Healthy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        ctx.also = value
        return value.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def leaves(value):
    return torch.tensor(value.tolist())


def train():
    weight = torch.zeros(2, requires_grad=True)
    root = weight.sqrt()
    root.sum().backward()
'''
DECORATOR = """import functools

def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)
    return wrapper
"""
SAVED = {
    "crlf": SOURCE.replace("\n", "\r\n").encode(),
    "cr": SOURCE.replace("\n", "\r").encode(),
    "tabs": SOURCE.replace("    ", "\t").encode(),
    "form feeds": SOURCE.replace("\n\n\n", "\n\f\n\f").replace("é", "\f \u2028 \x85 \x1c").encode(),
    "bom": SOURCE.encode("utf-8-sig"),
    "latin-1": f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
    "shift-jis": f"# -*- coding: shift_jis -*-\n{SOURCE.replace('é', '表')}".encode("shift_jis"),
    "other alphabets": SOURCE.replace("hidden", "隐藏").replace("grad)", "ﬁ)").replace("grad *", "ﬁ *").encode(),
    "decorators": (DECORATOR + SOURCE.replace("    def ", "    @logged\n    def ")).encode(),
    "in a function": f"def f():\n{textwrap.indent(SOURCE, '  ')}  return locals()\nglobals().update(f())".encode(),
    "text at the margin": SOURCE.replace("Text.", "Text\nat the margin.").replace("        # é", "# é").encode(),
    "no last newline": SOURCE.rstrip().encode(),
}
LARGE = torch.full((2, 3), 900.0, requires_grad=True)


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(place):
        monkeypatch.syspath_prepend(place)
        try:
            return vars(importlib.import_module("saved"))
        finally:
            sys.modules.pop("saved", None)

    return run


def reloaded(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


def findings_in(names):
    """One each from check, the doctor and a refusal."""
    assert gw.check(names["Healthy"], rand(3)).ok
    with gw.watch() as report:
        names["train"]()
    with pytest.raises(gw.Unsupported) as refusal:
        gw.script(names["leaves"], rand(3))
    found = [source.findings[0] for source in (gw.check(names["Keeps"], rand(3)), report, refusal.value)]
    assert [finding.code for finding in found] == ["GW201", "GW321", "GW101"]
    return found


def assert_everything_works(names):
    found = findings_in(names)
    lines = ["ctx.result = value.exp()", "root = weight.sqrt()", "return torch.tensor(value.tolist())"]
    assert [finding.cause.text for finding in found] == lines
    assert found[1].help.endswith("root = weight.clamp(min=1e-12).sqrt()")
    model, op = names["Net"](), gw.compile(names["Scale"], backend="portable")
    shipped = reloaded(gw.script(model, rand(2, 3)))
    for value in (rand(4, 3), LARGE):
        assert_matches(shipped, model, value)
        assert_matches(op, names["Scale"].apply, value)
        assert op.backend == "portable"


def assert_the_cause_is_named(names, cause):
    for finding in findings_in(names):
        assert cause in str(finding) and not finding.cause.text
    assert cause in gw.check(names["Keeps"], rand(3)).to_html()
    model, op = names["Net"](), gw.compile(names["Scale"], backend="portable")
    shipped = reloaded(gw.script(model, rand(2, 3)))
    assert_matches(shipped, model, rand(4, 3))
    with pytest.raises(torch.jit.Error, match=f"assuming that .*{cause}"):
        shipped(LARGE)
    for value in (rand(4, 3), LARGE):
        assert_matches(op, names["Scale"].apply, value)


@pytest.mark.parametrize("form", SAVED)
def test_a_file(tmp_path, imported, form):
    (tmp_path / "saved.py").write_bytes(SAVED[form])
    assert_everything_works(imported(tmp_path))


def test_a_zip_archive(tmp_path, imported):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        archive.writestr("saved.py", SOURCE)
    assert_everything_works(imported(tmp_path / "code.zip"))


def test_a_package_with_only_bytecode(tmp_path, imported):
    (tmp_path / "saved").mkdir()
    (tmp_path / "gone.py").write_text(SOURCE, "utf-8")
    py_compile.compile(tmp_path / "gone.py", tmp_path / "saved" / "__init__.pyc")
    (tmp_path / "gone.py").unlink()
    assert_the_cause_is_named(imported(tmp_path), "the source file is not there")


def test_a_file_that_python_runs_but_cannot_show(tmp_path, imported):
    (tmp_path / "saved.py").write_bytes(SOURCE.encode("latin-1"))
    try:
        names = imported(tmp_path)
    except SyntaxError:
        pytest.skip("this Python rejects undeclared bytes in a comment")
    assert_the_cause_is_named(names, "the source file cannot be decoded")


def test_a_string():
    names = {"__name__": "__main__"}
    exec(compile(SOURCE, "<typed>", "exec"), names)
    assert_the_cause_is_named(names, "Python keeps no source")


def test_a_file_edited_before_we_read_it(tmp_path, imported):
    (tmp_path / "saved.py").write_text(SOURCE, "utf-8")
    names = imported(tmp_path)
    (tmp_path / "saved.py").write_text("# One.\n# Two.\n" + SOURCE, "utf-8")
    assert_the_cause_is_named(names, "the file has changed since it was imported")
    assert_everything_works(imported(tmp_path))


def test_a_file_edited_after_we_read_it(tmp_path, imported):
    (tmp_path / "saved.py").write_text(SOURCE, "utf-8")
    names = imported(tmp_path)
    assert_everything_works(names)
    (tmp_path / "saved.py").write_text(SOURCE.replace("+ 1", "+ 22").replace("sqrt", "abs"), "utf-8")
    assert_everything_works(names)


def test_a_file_edited_and_imported_again(tmp_path, imported):
    for header in ("# One.\n# Two.\n", ""):
        (tmp_path / "saved.py").write_text(header + SOURCE, "utf-8")
        assert_everything_works(imported(tmp_path))


HELPERS = """import torch

def factor() -> float:
    return 3.0

class Helper:
    def __init__(self, base: float):
        self.base = base

    def gain(self) -> float:
        return self.base * 5 * factor()

class Net(torch.nn.Module):
    @property
    def shift(self) -> float:
        return 7.0

    def forward(self, x):
        if x.sum() > 5000:
            x = x + self.shift + Helper(2.0).gain()
        return x * 2
"""


@pytest.mark.parametrize(("old", "new"), [("7.0", "70.0"), ("* 5", "* 50"), ("3.0", "30.0")])
def test_torchscript_does_not_compile_an_edited_property_or_class(tmp_path, imported, old, new):
    (tmp_path / "saved.py").write_text(HELPERS, "utf-8")
    model = imported(tmp_path)["Net"]()
    (tmp_path / "saved.py").write_text(HELPERS.replace(old, new), "utf-8")
    assert gw.script(model, rand(2, 3))(LARGE)[0, 0] == (900 + 7 + 2 * 5 * 3) * 2


def test_a_parameter_in_another_alphabet():
    def model(größe, θ=2.0):
        return größe * θ

    assert_matches(reloaded(gw.script(model, (rand(3), 3.0))), model, rand(4), 0.5)
    with pytest.raises(gw.Unsupported, match="`θ` is passed by a keyword with letters outside ASCII"):
        gw.script(model, rand(3), kwargs={"θ": 3.0})


def test_python_c_standard_input_and_notebook_cells(tmp_path, monkeypatch):
    """To save time, the process that gets the text with `-c` also runs it as cells."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    checks = f"""
import linecache, sys
sys.path[:0] = {[os.path.dirname(__file__), *sys.path]!r}
import test_saved_source as tests
from IPython.core.interactiveshell import InteractiveShell

# Python keeps the text of -c from 3.13 on.
if linecache.getlines("<string>"):
    tests.assert_everything_works(globals())
else:
    tests.assert_the_cause_is_named(globals(), "Python keeps no source")
shell = InteractiveShell.instance()
for header in ("", "%time pass\\n", "import asyncio\\nawait asyncio.sleep(0)\\n"):
    shell.run_cell(header + tests.SOURCE, store_history=True).raise_error()
    tests.assert_everything_works(shell.user_ns)
print("done")
"""
    assert run_python(SOURCE + checks).endswith("done\n")
    script = SOURCE + "import gradwright as gw\nprint(gw.ship(Net(), torch.ones(3), 'net.pt'))"
    printed = subprocess.check_output([sys.executable, "-"], input=script.encode(), cwd=tmp_path).decode()
    assert "Scale: portable" in printed and "(<stdin>:9; Python keeps no source" in printed


def test_lambdas_on_one_line():
    models = [lambda x: x * 2 if x.max() < 100 else x, lambda x, f=lambda y: y * 3: f(x) if x.max() < 100 else -x]
    for model in models:
        assert_matches(gw.script(model, rand(2, 3)), model, LARGE)
