"""Dropout as random bits, 32 at a time, which the other kernels share."""
