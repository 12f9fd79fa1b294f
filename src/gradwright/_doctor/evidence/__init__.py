"""Ways to read the state of a run: source text, variables, graphs and tensor values."""
