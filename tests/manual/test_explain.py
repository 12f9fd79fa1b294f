"""The examples of GW1xx and GW2xx are run here. Those of GW3xx are training scripts, which the doctor's tests run."""

import os
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

import gradwright as gw
from gradwright._findings.explain import all_codes, explanation, rules_page

ROOT = Path(__file__).parents[2]
RUN_HERE = [code for code in all_codes() if code < "GW3"]
# These two are notes that the right example gets too, so the examples differ in something else.
ALWAYS_NOTED = ("GW219", "GW221")


def findings_of(example, folder):
    path = folder / f"example_{len(list(folder.iterdir()))}.py"
    path.write_text(example)
    try:
        with mock.patch.dict(os.environ):
            names = runpy.run_path(str(path), {"torch": torch, "gw": gw})
    except gw.GradwrightError as error:
        return error.findings
    return names["report"].findings if "report" in names else []


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(code):
        if code == "GW111":
            monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "empty cache"))
        rule = explanation(code)
        return findings_of(rule.wrong, tmp_path), findings_of(rule.right, tmp_path)

    return run


# The example of GW107 records 50,000 operations.
@pytest.mark.parametrize(
    "code",
    [pytest.param(code, marks=[pytest.mark.slow] * (code == "GW107")) for code in RUN_HERE if code not in ALWAYS_NOTED],
)
def test_the_wrong_example_gets_the_code_and_the_right_one_does_not(examples, code):
    wrong, right = examples(code)
    assert code in {finding.code for finding in wrong}, wrong
    assert not [finding for finding in right if finding.code == code or finding.severity != "note"], right


def test_declaring_a_surrogate(examples):
    assert [[finding.code for finding in found] for found in examples("GW219")] == [["GW216"], ["GW219"]]


def test_turning_a_no_into_a_yes(examples):
    wrong, right = ([finding.message for finding in found] for found in examples("GW221"))
    assert "torch.func.grad: no (no setup_context)" in wrong and "torch.func.grad: yes" in right


def test_every_code_is_explained():
    sources = "".join(path.read_text() for path in (ROOT / "src" / "gradwright").rglob("codes.py"))
    assert sorted(set(re.findall(r'"(GW\d+)"', sources))) == all_codes()


def test_the_rules_page_is_current():
    command = "python -m gradwright._findings.explain > docs/rules.md"
    assert (ROOT / "docs" / "rules.md").read_text() == rules_page(), f"docs/rules.md is stale. Run: {command}"
