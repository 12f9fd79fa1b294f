"""Derives the backward of ordinary code, from IR to IR."""
