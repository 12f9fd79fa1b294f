"""A torch that we have never seen. Each case changes a private API in a fresh process, before gradwright is used."""

import json
import textwrap
from pathlib import Path

import pytest
import torch
from support import Clip, Net, Spike, assert_matches, rand, run_python

import gradwright as gw
from gradwright import _support
from gradwright._backends.native.libraries import build, loading
from gradwright._torch_private import autograd, changes, rehearsal

JOBS = """
import json, warnings
import gradwright as gw

class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 2

def watch():
    with gw.watch():
        pass

def failure(job):
    try:
        job()
    except gw.GradwrightError as error:
        return [str(finding) for finding in error.findings]

x = torch.ones(2, requires_grad=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    model, op = gw.compile(lambda x: Twice.apply(x) * 3), gw.compile(Twice)
    (model(x) + op(x) + op.apply(x)).sum().backward()
jobs = [lambda: gw.script(lambda x: Twice.apply(x), x), lambda: gw.check(Twice, x), watch]
jobs.append(lambda: gw.compile(Twice, backend="native"))
warned = [(str(each.message), each.filename) for each in caught]
print(json.dumps([x.grad.tolist(), warned, *map(failure, jobs)]))
"""


def assert_names_both_versions(text, torch_version="9.1.0"):
    assert "GW120" in text and f"gradwright {gw.__version__}" in text
    assert f"torch {torch_version}" in text and "{}.{}".format(*changes.NEWEST) in text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("del torch._C._is_any_autocast_enabled", "_is_any_autocast_enabled"),
        ("del torch._C._autograd._top_saved_tensors_default_hooks", "_top_saved_tensors_default_hooks"),
        ("torch._C._autograd._top_saved_tensors_default_hooks = lambda: None", "takes 0 positional arguments"),
    ],
    ids=["read on import", "read in a call", "other arguments"],
)
def test_every_job_says_so_and_compile_runs_the_model(change, named):
    grad, warned, *errors = json.loads(run_python(f"import torch\ntorch.__version__ = '9.1.0'\n{change}\n{JOBS}"))
    ((warning, file),) = warned
    assert grad == [10, 10] and file == "<string>"
    for (text,) in [[warning], *errors]:
        assert_names_both_versions(text)
        assert named in text


def test_the_doctor_does_not_call_a_run_clean_that_it_could_not_see(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.ones(1, requires_grad=True).sum().backward()\nprint('ran')")
    code = """
        import torch
        from gradwright._cli import main

        torch.__version__ = "9.1.0"
        # This torch still has the function that the doctor hooks, and no longer calls it.
        engine = torch.autograd._engine_run_backward
        torch.autograd.backward = lambda y, *_, **__: engine((y,), (torch.ones(()),), False, False, (), True, True)
        print(main(["doctor", "--json", "report.json", "train.py"]))
    """
    assert run_python(textwrap.dedent(code), cwd=tmp_path).split() == ["ran", "1"]
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["code"], finding["severity"]) == ("GW120", "error")
    assert "a backward pass can't be watched" in finding["message"]


def test_a_probe_that_cannot_go_in_is_an_error_on_any_torch(monkeypatch):
    monkeypatch.setattr(autograd, "ENGINE_CALL", (torch.autograd, "gone"))
    with gw.watch() as report:
        rand(2).sum().backward()
    assert not report.ok and [finding.code for finding in report.findings] == ["GW390"]


@pytest.fixture
def unseen(monkeypatch):
    monkeypatch.setattr(changes, "NEWEST", (2, 0))
    rehearsal._failure.cache_clear()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_an_unseen_torch_that_has_not_changed_is_taken_as_it_is(unseen, mode):
    with mode():
        for job in ("ship", "compile", "check", "doctor"):
            _support.require_torch(job)
    assert not torch.is_anomaly_enabled()
    with gw.watch() as report:
        assert gw.check(Clip, rand(3), surrogate=True).findings
    assert "GW120" not in str(report)


def test_the_users_own_mistake_is_not_blamed_on_an_unseen_torch(unseen):
    with pytest.raises(gw.Unsupported, match="GW109"):
        gw.script(lambda x: Spike.apply(x, 1, 2), rand(3))


def test_a_runtime_that_does_not_compile_is_tried_once_and_warned_of_once(unseen, monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", compiler(f"echo >> {tmp_path}/runs; echo 'error: Node has no member' >&2; exit 1"))
    for module, name in ((loading, "_loaded"), (loading, "_runtimes"), (build, "_rejections")):
        monkeypatch.setattr(module, name, {})
    monkeypatch.setattr(_support, "_warned", type(_support._warned)())
    model = torch.nn.Sequential(Net(Spike), torch.nn.Linear(3, 4), Net(Clip))
    with pytest.warns(UserWarning, match="Node has no member") as caught:
        assert_matches(gw.compile(model), model, rand(2, 4))
    assert len(caught) == 1 and (tmp_path / "runs").read_text() == "\n"
    assert_names_both_versions(str(caught[0].message), torch.__version__)


def test_the_package_asks_for_the_oldest_torch_that_is_tested():
    root = Path(__file__).parents[1]
    assert '"torch>={}.{}"'.format(*changes.OLDEST) in (root / "pyproject.toml").read_text()
    workflow = (root / ".github" / "workflows" / "test.yml").read_text()
    assert all(f'torch: "2.{minor}.' in workflow for minor in range(changes.OLDEST[1], changes.NEWEST[1] + 1))
