"""The doctor: watches a training run, changes nothing, and names the line that causes trouble."""
