"""Train a small GPT-2 on the bytes of a text file, with gpt1_kernels alone: python examples/nanogpt.py book.txt"""

import argparse
from pathlib import Path

import torch
from torch import nn

from gpt1_kernels import autocast_dtype, embedding
from gpt1_kernels.nn import LinearCrossEntropy, TransformerEncoder


class GPT2(nn.Module):
    def __init__(self, vocab_size, context, width, layers, dropout=0.1):
        super().__init__()
        self.dropout = dropout
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = TransformerEncoder(
            d_model=width,
            nhead=max(width // 64, 1),
            num_layers=layers,
            dim_feedforward=4 * width,
            dropout=dropout,
            activation="gelu_tanh",
            batch_first=True,
            norm_first=True,
        )
        self.head = LinearCrossEntropy(width, vocab_size, bias=False)  # its weight is the table of tokens too
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids, targets=None):
        """The loss, or without targets the logits."""
        x = embedding(ids, self.head.weight, self.positions, dropout_p=self.dropout if self.training else 0.0)
        return self.head(self.blocks(x, is_causal=True), targets)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
for name, default in {"steps": 1000, "batch-size": 32, "context": 256, "width": 384, "layers": 6}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
args = parser.parse_args()
if args.width > 64 and args.width % 64:
    parser.error(f"--width is {args.width}; it must be a multiple of a head's width, 64")

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = autocast_dtype(device)  # bf16, or fp16 on a T4, whose loss must be scaled
scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
model = GPT2(256, args.context, args.width, args.layers).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)

tokens = torch.tensor(list(args.text.read_bytes()), device=device)
if len(tokens) <= args.context:
    parser.error(f"{args.text} has {len(tokens)} bytes; it needs more than --context, {args.context}")
windows = tokens.unfold(0, args.context + 1, 1)

for step in range(1, args.steps + 1):
    batch = windows[torch.randint(len(windows), (args.batch_size,), device=device)]
    with torch.autocast(device, dtype, enabled=device == "cuda"):
        loss = model(batch[:, :-1], batch[:, 1:])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:  # reading the loss waits for the GPU
        print(f"step {step}: loss {loss.item():.3f}")

model.eval()
ids = tokens[None, :8]
with torch.no_grad(), torch.autocast(device, dtype, enabled=device == "cuda"):
    for _ in range(args.context):
        probabilities = model(ids[:, -args.context :])[:, -1].softmax(-1)
        ids = torch.cat([ids, probabilities.multinomial(1)], 1)
print(bytes(ids[0].tolist()).decode(errors="replace"))
