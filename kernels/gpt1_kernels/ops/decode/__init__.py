"""The kernels of one decode step, in which each row has one new token. None has a backward pass.

Their references are what a CPU decodes on: `Cache.attend`, and `project` in block/decode/cpu.py.
"""
