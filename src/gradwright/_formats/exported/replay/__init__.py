"""Runs the IR under `torch.export`, as operators that overwrite nothing, on tensors of symbolic size."""
