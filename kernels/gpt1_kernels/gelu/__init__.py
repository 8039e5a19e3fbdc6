"""Bias + GELU."""
