"""Builds, caches and loads the libraries of generated code."""
