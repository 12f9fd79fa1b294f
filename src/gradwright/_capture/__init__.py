"""Turns the user's Python into the IR, by running it on an example and recording what it does to tensors."""
