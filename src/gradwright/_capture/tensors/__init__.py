"""Calls of torch functions and tensor methods, as ATen operators and primitives."""
