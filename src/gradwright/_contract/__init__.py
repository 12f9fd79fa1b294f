"""The rules for a custom Function that can be judged by watching one real call. `check` and the doctor share them."""
