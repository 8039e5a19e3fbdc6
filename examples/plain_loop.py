"""Fine-tune GPT-1 on a text file in a plain PyTorch loop: python examples/plain_loop.py book.txt"""

import argparse
from pathlib import Path

import torch

import gpt1
from gpt1_kernels import autocast_dtype

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="openai-community/openai-gpt")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--out", default="runs/plain-loop")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = gpt1.Tokenizer.from_pretrained(args.model)
model = gpt1.GPT.from_pretrained(args.model).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=6.25e-5)
dtype = autocast_dtype(device)  # bf16, or fp16 on an older GPU such as a T4
scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)

tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8-sig")), device=device)
if len(tokens) <= args.context:
    parser.error(f"{args.text} has {len(tokens)} tokens; it needs more than --context, {args.context}")
windows = tokens.unfold(0, args.context + 1, 1)

for step in range(1, args.steps + 1):
    batch = windows[torch.randint(len(windows), (args.batch_size,), device=device)]
    with torch.autocast(device, dtype, enabled=device == "cuda"):
        loss = model(batch[:, :-1], shift_labels=batch[:, 1:]).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:  # reading the loss waits for the GPU
        print(f"step {step}: loss {loss.item():.3f}")

model.save_pretrained(args.out)
tokenizer.save_pretrained(args.out)
print(tokenizer.decode(model.generate(tokens[None, :8], max_new_tokens=30)))
