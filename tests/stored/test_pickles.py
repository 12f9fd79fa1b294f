"""What `torch.save` wrote with a released gradwright still opens, and what it writes today will."""

from pathlib import Path

from support import run_python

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
