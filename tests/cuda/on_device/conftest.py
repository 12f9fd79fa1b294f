import pytest
import torch
from on_cuda import IS_REAL
from stand_in import StandIn

# PyTorch counts its devices at the first backward.
_stand_in = None if IS_REAL else StandIn()
assert not IS_REAL or torch.cuda.is_available(), "PyTorch sees no GPU"


@pytest.fixture
def stand_in():
    if _stand_in is None:
        pytest.skip("it looks inside the stand-in device")
    yield _stand_in
    _stand_in.faults.clear()
    _stand_in.driver.capturing = _stand_in.driver.reversed = 0
    _stand_in.set_stream(0, 0)
