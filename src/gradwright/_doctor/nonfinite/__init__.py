"""NaN and inf: where one was born, and how it reached the loss or a gradient."""
