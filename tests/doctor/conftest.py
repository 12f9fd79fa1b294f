import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass

import pytest

LOOP = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def step(x=None):
    loss = model(torch.randn(8, 4) if x is None else x).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    return loss

"""


@dataclass
class Folder:
    """A project to run commands in."""

    path: object

    def write(self, text, name="train.py", loop=False):
        file = self.path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(LOOP * loop + textwrap.dedent(text))

    def python(self, *args, **options):
        env = {**os.environ, "OMP_NUM_THREADS": "1", **options.pop("env", {})}
        command = [sys.executable, *args]
        return subprocess.run(command, cwd=self.path, capture_output=True, text=True, timeout=300, env=env, **options)

    def doctor(self, *args, **options):
        return self.python("-m", "gradwright", "doctor", "--json", "report.json", *args, **options)

    def report(self, name="report.json"):
        report = json.loads((self.path / name).read_text())
        assert not [finding for finding in report["findings"] if finding["kind"] == "doctor"], report
        return report

    def causes(self, name="report.json"):
        """Each finding's code, with the name of its file and the text of its line."""
        found = []
        for finding in self.report(name)["findings"]:
            if finding["severity"] != "note":
                file = self.path / finding["cause"]["file"]
                found.append(
                    (finding["code"], file.name, file.read_text().splitlines()[finding["cause"]["line"] - 1].strip())
                )
        return found


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)
