"""Dropout masks, one bit an element, which the other kernels read."""
