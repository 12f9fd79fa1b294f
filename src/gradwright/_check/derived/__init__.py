"""Writes the right backward for a Function whose own is wrong, as Python in the user's names."""
