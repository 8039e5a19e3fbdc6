"""Bias + dropout + residual + LayerNorm."""
