"""The examples of `gradwright explain` for the doctor's codes."""

import contextlib
import runpy

import pytest
import torch

import gradwright as gw
from gradwright._findings.explain import all_codes, explanation

pytestmark = pytest.mark.filterwarnings("ignore")


def codes_of(example, path, *tolerated):
    path.write_text(example)
    with contextlib.suppress(*tolerated), gw.watch() as report:
        runpy.run_path(str(path), {"torch": torch, "gw": gw})
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("code", [code for code in all_codes() if code.startswith("GW3")])
def test_the_wrong_example_gets_the_code_and_the_right_one_nothing(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rule = explanation(code)
    # No example can make the doctor fail. Those of GW390 show how to notice that it has.
    assert codes_of(rule.wrong, tmp_path / "wrong.py", RuntimeError) == [code] * (code != "GW390")
    assert codes_of(rule.right, tmp_path / "right.py") == []
