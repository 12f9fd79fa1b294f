"""Writes the kernels for NVIDIA GPUs."""
