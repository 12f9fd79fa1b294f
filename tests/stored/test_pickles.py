"""What `torch.save` wrote with a released gradwright still opens, and what it writes today will."""

import pickle
import pickletools
from pathlib import Path

import stored_models
import torch
from support import run_python

import gradwright as gw

HERE = Path(__file__).parent
OPEN_AND_COMPARE = """
    import sys, torch
    stored = torch.load(sys.argv[1], weights_only=False)
    import gradwright as gw, stored_models, support
    for name, (today, plain) in stored_models.callables().items():
        assert type(stored[name]).__name__ == type(today).__name__, name
        support.assert_matches(stored[name], plain, support.rand(5, 4))
    assert type(stored["late"]) is gw.Late and type(stored["error"]) is gw.Unsupported
    print(stored["shipment"], stored["error"], stored["compiled model"].compiled_functions[support.Spike].backend)
"""


def assert_opens(path):
    printed = run_python(OPEN_AND_COMPARE, path, cwd=HERE.parent)
    assert "Spike: portable" in printed and "equal: the example" in printed
    assert "error[GW105]: it can't be recorded\n  --> model.py:3" in printed
    assert printed.endswith("native\n")


def test_pickles_of_the_first_release_open():
    assert_opens(HERE / "samples" / "pickles-1.pt")


def test_new_pickles_name_only_what_never_moves(tmp_path):
    stored = torch.load(HERE / "samples" / "pickles-1.pt", weights_only=False)
    stored |= {name: made for name, (made, _) in stored_models.callables().items()}
    named = {arg for step, arg, _ in pickletools.genops(pickle.dumps(stored, protocol=2)) if step.name == "GLOBAL"}
    ours = {name for name in named if name.startswith("gradwright")}
    assert ours == {"gradwright Unsupported", "gradwright._pickles rebuild", "gradwright._pickles by_name"}
    torch.save(stored, tmp_path / "again.pt")
    assert_opens(tmp_path / "again.pt")


def test_a_former_module_gives_only_what_pickles_name():
    code = "import sys, gradwright._op as old; print('torch' in sys.modules, hasattr(old, 'MAX_RETRIES'))"
    assert run_python(code).split() == ["False", "False"]
    assert pickle.loads(b"cgradwright._op\nOp\n.") is gw.Op
