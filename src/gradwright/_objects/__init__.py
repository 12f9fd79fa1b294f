"""Reading, comparing and restoring the user's objects: containers, modules, functions and state."""
