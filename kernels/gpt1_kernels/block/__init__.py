"""Whole transformer blocks as one op, which fuses across the parts and costs little host time.

op.py          checks, and the grouping of blocks into autograd nodes
node.py        one such node
launchers.py   a block: two sublayers, each followed by a norm
attention.py   the attention sublayer, forward and backward
mlp.py         the MLP sublayer, forward and backward
linear.py      the seam that every matmul goes through; lora.py and epilogue.py serve it
reference.py   the same blocks in plain PyTorch
"""
