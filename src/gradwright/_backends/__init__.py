"""Ways to run a program with its custom gradient: on stock operators, or as generated C++."""
