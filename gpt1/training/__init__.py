"""The training loop, and pretraining on it."""
