"""Accounts for each gradient: which terms of the loss reach which parameters, and which passes feed each update."""
