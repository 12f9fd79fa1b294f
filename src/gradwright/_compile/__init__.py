"""`gw.compile`, and the models that it returns."""
