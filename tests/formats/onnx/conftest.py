import pytest

import gradwright as gw
from gradwright._formats.table import ONNX
from gradwright._ship.verify.oracle import Oracle


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """`gw.ship`, which opens the written file in this process. A new one would take longer than all the rest."""
    monkeypatch.setattr(Oracle, "verify_fresh", lambda self, path, _: self.verify_saved(ONNX, str(path)))
    return lambda model, inputs, **options: gw.ship(model, inputs, tmp_path / "model.onnx", **options)
