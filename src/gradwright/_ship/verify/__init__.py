"""Compares a converted model with eager PyTorch, here and in a fresh process."""
