"""Every private API of PyTorch that we use. Each has a test that fails when it changes."""
