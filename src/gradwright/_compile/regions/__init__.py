"""Compiles a whole call of a model, or of its parts, and not only the Functions in it. Start at `region.py`."""
