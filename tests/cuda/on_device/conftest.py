import os

import pytest
import stand_in as aid
import torch

assert aid.running or torch.cuda.is_available(), "PyTorch sees no GPU"


@pytest.fixture(autouse=True)
def other_processes_have_the_device_too(monkeypatch):
    if aid.running:
        monkeypatch.setenv("PYTHONPATH", str(aid.HERE), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def nothing_is_dropped(capfd):
    """A dropped kernel gives eager's results. In forward, PyTorch prints the warning and Python doesn't see it."""
    yield
    assert "has dropped" not in (printed := capfd.readouterr().err), printed


@pytest.fixture
def stand_in():
    if not aid.running:
        pytest.skip("it looks inside the stand-in device")
    yield aid.running
    aid.running.faults.clear()
    aid.running.driver.capturing = aid.running.driver.reversed = 0
    aid.running.set_stream(0, 0)
