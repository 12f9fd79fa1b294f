"""Errors of backward, silent writes, and mistakes in Functions."""
