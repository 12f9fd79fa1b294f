"""Every example runs. They are found by scanning, so a new one is covered."""

import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SAYS = {
    "wont_script.py": ["torch.jit.script: AttributeError", "Softplus: portable", "equal eager's: True"],
    "surrogate.py": ["Spike: portable", "spikes [0.0, 0.0, 1.0], gradient [0.25, 1.0, 0.0625]"],
    "saved_or_ctx.py": ["error[GW201]", "0.5 times the true one", "Draft: 2 errors", "Fixed: no problems found"],
    "late_value.py": ["accuracy 100%", "no problems found (100 steps)"],
    "three_errors.py": ["{}: ['GW301']", "{'retain_graph': True}: ['GW301']", "True}: ['GW321']", "12}: nothing found"],
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_a_short_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*should not be instantiated")
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and all(text in printed for text in SAYS.get(name, ())), printed


def test_each_example_is_in_the_index_and_each_folder_in_a_test():
    index = (EXAMPLES / "README.md").read_text("utf-8")
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    for path in EXAMPLES.iterdir():
        if path.suffix == ".py":
            assert f"python examples/{path.name}" in index
        elif path.is_dir() and path.name[0] not in "._":
            assert f"]({path.name}" in index and re.search(rf"examples\W+{path.name}\b", tests), path.name


def test_the_demo():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/spiking_digits/demo.py"], text=True)
    before, loaded, after = map(float, re.findall(r"accuracy .*: ([\d.]+)%", printed))
    assert before == loaded and after > 93
    assert re.search("Could not export Python function call 'Spike'|method apply .* not supported", printed)
    assert "x as fast" in printed


@pytest.mark.slow
def test_fine_tuning_a_shipped_distilbert():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/domain_adaptation/finetune.py"], text=True)
    losses = [float(loss) for loss in re.findall(r"opinion loss ([\d.]+)", printed)]
    assert "Reverse: portable" in printed and losses[-1] < losses[0] / 2
