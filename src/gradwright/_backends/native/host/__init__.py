"""Writes the C++ around the kernels: forward, backward and their calls of ATen."""
