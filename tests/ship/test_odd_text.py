"""The user's names, strings and paths stay text, in generated code, files, pages and the terminal."""

import ast
import html.parser
import importlib.util
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import assert_matches, function, rand
from torch import nn

import gradwright as gw
from gradwright._backends.native.libraries import build
from gradwright._cli import main

ODD = "a \"q\" 'r' \\ */ </script><img src=x> ${x} $(y) ; # [bold] \x1b[2J \x9b \u202e {z} %s ??/ \n é隐 end\\"
FILE_NAME = ODD.replace("/", "|")
OBEYED = re.compile("[\x1b\x9b\u202e]")
SOURCE = f"""import torch

ODD = {ODD!r}


class Odd(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mode):
        assert mode == ODD, ODD
        return x * (2, 3)[x.dim() - 1]  # {ODD.replace(chr(10), "")}

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.25, 0.25), None


class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.kept = {{ODD: x.exp()}}  # {ODD.replace(chr(10), "")}
        return ctx.kept[ODD]

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.kept[ODD]


class Net(torch.nn.Module):
    def forward(self, x):
        return {{ODD: Odd.apply(x, ODD)}}


Odd.__name__ = Keeps.__name__ = Net.__name__ = ODD


def model():
    return Net(), torch.ones(2, 3, requires_grad=True)


def example():
    return Keeps, torch.ones(3, requires_grad=True)


def train():
    layers = torch.nn.ModuleDict({{ODD: torch.nn.Linear(2, 2)}})
    optimizer = torch.optim.SGD(layers.parameters(), 0.1)
    (layers[ODD].weight * 0).sqrt().sum().backward()  # {ODD.replace(chr(10), "")}
    optimizer.step()
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / FILE_NAME / f"{FILE_NAME}.py"
    path.parent.mkdir()
    path.write_text(SOURCE, "utf-8")
    monkeypatch.syspath_prepend(path.parent)
    return path


def imported(path):
    spec = importlib.util.spec_from_file_location("odd", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_inert(page):
    tags = set()
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(page)
    assert "section" in tags and not tags & {"img", "script"}
    assert "&lt;img src=x&gt;" in page and not OBEYED.search(page)


@pytest.mark.parametrize("suffix", [".pt", ".pt2", ".onnx"])
def test_shipping(file, capsys, suffix):
    out = file.with_suffix(suffix)
    assert main(["ship", f"{file}:model", str(out)]) == 0
    assert main(["inspect", str(out)]) == 0
    printed = capsys.readouterr()
    assert "</script><img src=x> ${x}" in printed.out and not OBEYED.search(printed.out + printed.err)
    # The line that it tells us to run.
    assert ast.literal_eval(re.search(r"(?:load|InferenceSession)\(('.*')\)", printed.out)[1]) == str(out)
    loaded, x = gw.load(out), rand(4, 3)
    if suffix == ".onnx":
        torch.testing.assert_close(torch.utils._pytree.tree_leaves(loaded(x.detach())), [x * 3])
        return
    assert list(loaded(x)) == [ODD]
    assert_matches(loaded, imported(file).Net(), x)
    cmake = Path(f"{out}.ops", "CMakeLists.txt").read_text("utf-8")
    assert re.search(r"\ngradwright_function\([\w. ]+\)\n$", cmake) and cmake.isascii() and "<img" not in cmake


def test_check(file, capsys):
    page, data = file.with_suffix(".html"), file.with_suffix(".json")
    assert main(["check", f"{file}:example", "--html", str(page), "--json", str(data)]) == 1
    printed = capsys.readouterr()
    assert "[bold] \\x1b[2J" in printed.out and not OBEYED.search(printed.out + printed.err)
    assert_inert(page.read_text("utf-8"))
    finding = json.loads(data.read_text("utf-8"))["findings"][0]
    assert (finding["code"], finding["cause"]["file"], finding["cause"]["line"]) == ("GW201", str(file), 20)


def test_the_doctor(file, capsys):
    with gw.watch() as report:
        imported(file).train()
    assert [(finding.code, finding.cause.file) for finding in report.findings] == [("GW321", str(file))]
    assert not OBEYED.search(capsys.readouterr().err + str(report))
    assert_inert(report.to_html())


def test_exceptions_and_warnings(file):
    """Python prints these itself."""
    with pytest.raises(gw.GradwrightError) as failure:
        gw.check(*imported(file).example()).raise_if_failed()
    leaves = function(lambda ctx, x: torch.tensor(x.tolist()), name=ODD)
    with pytest.warns(UserWarning, match="as it is") as caught:
        gw.compile(leaves)(rand(3))
    for text in (str(failure.value), str(caught[0].message)):
        assert "<img src=x>" in text and not OBEYED.search(text)


def test_a_file_name_that_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"mod\xe8le.py")
    path.write_text(SOURCE, "utf-8")
    model = imported(path).Net()
    assert_matches(gw.script(model, rand(2, 3)), model, rand(4, 3))
    with pytest.raises(gw.GradwrightError, match=r"mod\\udce8le\.pt, since that path isn't UTF-8"):
        gw.ship(model, rand(2, 3), path.with_suffix(".pt"))


def test_the_cache_folder(tmp_path, monkeypatch):
    runtime = build.runtime_binary(build.Runtime.current())
    cache = tmp_path / FILE_NAME
    cache.mkdir(mode=0o700)
    shutil.copytree(
        runtime.parent, cache / runtime.parent.name, ignore=lambda _, names: [n for n in names if "runtime" not in n]
    )
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(cache))
    fn = function(lambda ctx, x: x * 1.25, name="InAnOddCache")
    assert_matches(gw.compile(fn, backend="native"), fn.apply, rand(3))
    assert list(cache.rglob("libInAnOddCache*.so"))


class Keyed(nn.Module):
    def __init__(self, *keys):
        super().__init__()
        self.layers = nn.ModuleDict({key: nn.Linear(3, 3) for key in keys})
        for key in keys:
            self.register_buffer(key, torch.ones(3))

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def converted(model, suffix):
    return gw.script(model, rand(2, 3)) if suffix == ".pt" else gw.export(model, rand(2, 3)).module()


@pytest.mark.parametrize(("suffix", "more"), [(".pt", []), (".pt2", ["θ隐"])])
def test_names_of_members_are_kept(suffix, more):
    model = Keyed("a b", "it's", "*/;${x}</script>#[b]%", "\t\x1b", "1st", *more)
    result = converted(model, suffix)
    assert set(result.state_dict()) == set(model.state_dict())
    x = rand(4, 3)
    torch.testing.assert_close(result(x), model(x))


@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
@pytest.mark.parametrize(
    ("key", "cause"), [('a"b', "double quote"), ("a\\tb", "backslash"), ("a\nb", "line break"), ("class", "keyword")]
)
def test_a_name_that_pytorch_cannot_write_is_refused(suffix, key, cause):
    with pytest.raises(gw.Unsupported, match=f"the name {re.escape(repr(key))} in layers .*{cause}"):
        converted(Keyed(key), suffix)


def test_torchscript_needs_ascii_names():
    with pytest.raises(gw.Unsupported, match=r"(?s)the name 'θ' in layers has letters outside ASCII.*ship to \.pt2"):
        converted(Keyed("θ"), ".pt")


def test_onnx_takes_any_name(tmp_path):
    model, x = Keyed(ODD, "class"), torch.randn(4, 3)
    gw.ship(model, torch.randn(2, 3), tmp_path / "model.onnx")
    torch.testing.assert_close(gw.load(tmp_path / "model.onnx")(x), model(x))
