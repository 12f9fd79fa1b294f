"""Analyses and rewrites of the IR, shared by the back ends."""
