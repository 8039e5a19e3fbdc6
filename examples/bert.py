"""Fine-tune BERT on sentence pairs with transformers' Trainer: python examples/bert.py MRPC/train.tsv MRPC/dev.tsv

It needs `pip install transformers accelerate`. The files are laid out as GLUE's MRPC: a header, then on each line a
label of 0 or 1 first and two sentences last, between tabs. Only the call to `gpt1.fuse` differs from a stock script.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import gpt1
from gpt1_kernels import autocast_dtype

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train", type=Path)
parser.add_argument("dev", type=Path)
parser.add_argument("--model", default="google-bert/bert-base-uncased")
parser.add_argument("--epochs", type=float, default=3)
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--stock", action="store_true", help="leave the model unfused, to compare")
parser.add_argument("--out", default="runs/bert")
args = parser.parse_args()

set_seed(args.seed)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
if not args.stock:
    gpt1.fuse(model)


def read(path: Path) -> list[dict]:
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8-sig").split("\n")[1:] if line.strip()]
    return [{**tokenizer(*row[-2:], truncation=True, max_length=128), "label": int(row[0])} for row in rows]


def scores(found) -> dict[str, float]:
    predicted, labels = found.predictions.argmax(-1), found.label_ids
    return {"accuracy": (predicted == labels).mean(), "f1": 2 * (predicted & labels).sum() / (predicted + labels).sum()}


dtype = autocast_dtype("cuda") if torch.cuda.is_available() else torch.float32  # bf16, or fp16 on a T4
settings = TrainingArguments(
    args.out,
    num_train_epochs=args.epochs,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    learning_rate=args.lr,
    warmup_steps=0.1,
    bf16=dtype == torch.bfloat16,
    fp16=dtype == torch.float16,
    save_strategy="no",
    seed=args.seed,
)
trainer = Trainer(model, settings, train_dataset=read(args.train), processing_class=tokenizer, compute_metrics=scores)
seconds = trainer.train().metrics["train_runtime"]
dev = trainer.evaluate(read(args.dev))
print(f"trained in {seconds:.0f} s; dev accuracy {dev['eval_accuracy']:.1%}, F1 {dev['eval_f1']:.1%}")
trainer.save_model()
