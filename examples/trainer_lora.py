"""Train LoRA adapters on GPT-1 with transformers' Trainer: python examples/trainer_lora.py book.txt

It needs `pip install transformers accelerate peft`. Each paragraph is a document, and batches are packed, not padded.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorWithFlattening, Trainer, TrainingArguments

import gpt1
from gpt1_kernels import autocast_dtype

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="openai-community/openai-gpt")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--out", default="runs/lora")
args = parser.parse_args()

tokenizer = gpt1.Tokenizer.from_pretrained(args.model)
paragraphs = tokenizer.encode_batch(args.text.read_text(encoding="utf-8-sig").split("\n\n"))
rows = [{"input_ids": ids[: args.context]} for ids in paragraphs if len(ids) > 1]

lora = LoraConfig(
    r=8, lora_dropout=0.05, target_modules=["c_attn", "c_proj", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM"
)
model = get_peft_model(gpt1.GPT.from_pretrained(args.model), lora)

dtype = autocast_dtype("cuda") if torch.cuda.is_available() else torch.float32  # bf16, or fp16 on a T4
settings = TrainingArguments(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch_size,
    learning_rate=5e-4,
    bf16=dtype == torch.bfloat16,
    fp16=dtype == torch.float16,
    logging_steps=10,
)
Trainer(model, settings, data_collator=DataCollatorWithFlattening(), train_dataset=rows).train()

model.merge_and_unload().save_pretrained(args.out)  # the adapters alone are in its checkpoint folders
tokenizer.save_pretrained(args.out)
