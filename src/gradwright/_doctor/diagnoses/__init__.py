"""One file for each kind of trouble."""
