"""A post-norm language model, one token at a time.

cache.py     the keys and values so far
weights.py   the model's parameters, and a copy of them laid out for the kernels
decoder.py   what every decoder shares
gpu.py       a decoder on the kernels; trial.py chooses among its variants
cpu.py       one on a CPU
"""
