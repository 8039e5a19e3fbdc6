"""Training on a task: one run, or all those of the paper."""
