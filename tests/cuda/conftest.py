import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("aids")))

# `make test-gpu` asks for a "gpu". Otherwise test_stand_in.py runs those tests, in a process of their own.
collect_ignore = [] if os.environ.get("GRADWRIGHT_TEST_DEVICE") else ["on_device"]
