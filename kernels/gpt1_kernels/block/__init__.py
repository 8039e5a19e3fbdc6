"""A stack of transformer blocks as one op.

op.py          the public function, which chooses between the two ways below
params.py      what describes a block; checks.py checks it
packing.py     leaves the padding out; gather.py does that on kernels
composed.py    the blocks from single ops, which run anywhere; reference.py runs it on their references
fused.py       the fused blocks, which fuse across the ops and cost little host time
  node.py        one of them as an autograd node
  assembly.py    from its parameters to its sublayers, and from their gradients back
  launchers.py   its two passes: attention.py and mlp.py, each followed by norm.py
  linear.py      the seam that every matmul goes through; lora.py and epilogue.py serve it
"""
