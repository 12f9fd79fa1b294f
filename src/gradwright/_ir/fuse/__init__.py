"""Rewrites a model's trace so that most of its work is done by units. `fuse.py` has the steps."""
