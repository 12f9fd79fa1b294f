import pytest

import gradwright as gw
from gradwright._formats.trial_runner import onnx_loader
from gradwright._ship.verify.oracle import Oracle


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """`gw.ship`, which opens the written file in this process. A new one would take longer than all the rest."""
    monkeypatch.setattr(Oracle, "verify_fresh", lambda self, path: self.verify_here(onnx_loader(str(path))))
    return lambda model, inputs, **options: gw.ship(model, inputs, tmp_path / "model.onnx", **options)
