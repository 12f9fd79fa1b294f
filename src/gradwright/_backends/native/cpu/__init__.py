"""Writes the kernels for the CPU."""
