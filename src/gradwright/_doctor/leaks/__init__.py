"""Memory that grows from step to step, and what holds it."""
