"""Parameters that never train: where their path is cut, or why no optimizer has or applies them."""
