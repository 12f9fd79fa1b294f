"""`gw.check`: runs a Function as it is, compares its backward with numerical derivatives, and tries to break it."""
