"""The `.pt` format. No other part of gradwright compiles or loads anything with `torch.jit`."""
