import re
import subprocess
import sys
from pathlib import Path

from support import run_python

ROOT = Path(__file__).parent.parent


def test_the_demo():
    printed = subprocess.check_output([sys.executable, ROOT / "examples/spiking_digits/demo.py"], text=True)
    before, loaded, after = map(float, re.findall(r"accuracy .*: ([\d.]+)%", printed))
    assert before == loaded and after > 93
    assert "Could not export Python function call 'Spike'" in printed and "x as fast" in printed


def test_the_readmes_example(tmp_path):
    (snippet,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    (tmp_path / "example.py").write_text(snippet)
    printed = run_python("import runpy; runpy.run_path('example.py')", cwd=tmp_path)
    assert printed.strip() == snippet.rpartition("# ")[2].strip()
