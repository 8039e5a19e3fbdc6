"""A fine-tuned classifier as transformers' `OpenAIGPTForSequenceClassification`, with a tokenizer to match."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

import tokenizers
import torch
from torch import Tensor

from gpt1.io import atomic
from gpt1.io.tensor_files import write_tensors
from gpt1.tasks.predicting.predictor import Predictor

_WHY_NOT = {
    "similarity": "is a similarity model, which sums both orders of a pair, and a pipeline reads one sequence",
    "multiple-choice": "is a multiple-choice model, which compares several sequences, and a pipeline reads one",
}
_START, _DELIMITER, _EXTRACT = _SPECIALS = "<gpt1-start>", "<gpt1-delimiter>", "<gpt1-extract>"


def export(run: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Write a classification or entailment model to `out`, a new or empty folder, for transformers to load.

    `pipeline("text-classification", out, truncation=True)` then gives the same labels and probabilities, or the same
    score. The last LayerNorm is merged into the head, so the export is no longer a language model.
    """
    out = Path(out).expanduser()
    atomic.recover(out)
    if out.exists() and (not out.is_dir() or any(not path.name.startswith(".") for path in out.iterdir())):
        raise FileExistsError(f"{out} exists and is not an empty folder; choose another --out")
    predictor = Predictor.from_pretrained(run)
    task, config = predictor.task, predictor.model.gpt.config
    if task.kind in _WHY_NOT:
        raise ValueError(f"{run} {_WHY_NOT[task.kind]}; only classification and entailment can be exported")
    if config.afn == "gelu_exact" or task.bounds:
        lacked = "bounds on a score" if task.bounds else "exact GELU"
        raise ValueError(f"{run} cannot be exported: transformers' GPT-1 has no {lacked}")

    labels = task.labels or (task.label,)
    with atomic.write_folder(out) as staged:
        settings = {
            "model_type": "openai-gpt",
            "architectures": ["OpenAIGPTForSequenceClassification"],
            **dataclasses.asdict(dataclasses.replace(config, n_positions=predictor.context)),
            "problem_type": "regression" if task.regression else "single_label_classification",
            "id2label": dict(enumerate(labels)),
            "label2id": {label: number for number, label in enumerate(labels)},
            "pad_token_id": _write_tokenizer(predictor, staged),
        }
        _write_json(staged / "config.json", settings)
        write_tensors(staged / "model.safetensors", _weights(predictor), {"format": "pt"})


@torch.no_grad()
def _weights(predictor: Predictor) -> dict[str, Tensor]:
    """transformers' head has no bias, so the last LayerNorm's carries ours.

    With x_hat for that LayerNorm's normalized input, our outputs are some A x_hat + c, and x_hat has mean 0. So a
    LayerNorm with gain 1 and bias 1 gives h = x_hat + 1, and a head whose rows are A's, shifted to sum to c, turns h
    into the same outputs. Nothing is inverted, so this holds for a head of any rank.
    """
    backbone, head = predictor.model.gpt.transformer, predictor.model.head
    state = {f"transformer.{name}": tensor for name, tensor in backbone.state_dict().items()}
    last = f"transformer.h.{len(backbone.h) - 1}.ln_2"
    gain, bias, weight = state[f"{last}.weight"], state[f"{last}.bias"], head.weight.double()
    slope = weight * gain * predictor.score_std
    offset = (weight @ bias.double() + head.bias) * predictor.score_std + predictor.score_mean
    return state | {
        f"{last}.weight": torch.ones_like(gain),
        f"{last}.bias": torch.ones_like(bias),
        "score.weight": (slope - slope.mean(1, keepdim=True) + offset[:, None] / len(gain)).to(gain.dtype),
        # Without the later positions, a text that should have been cut is an error, and never another answer.
        "transformer.positions_embed.weight": backbone.positions_embed.weight[: predictor.context].clone(),
    }


def _write_tokenizer(predictor: Predictor, folder: Path) -> int:
    """Ours, with a template that adds the special tokens. Returns the padding's id."""
    predictor.tokenizer.save_pretrained(folder)
    path, specials = folder / "tokenizer.json", dict(zip(_SPECIALS, predictor.specials, strict=True))
    stored = json.loads(path.read_bytes())
    if stored["model"]["type"] == "BPE":  # no merge makes the special tokens, so no text can spell one
        stored["model"]["vocab"] |= {token["content"]: token["id"] for token in stored["added_tokens"]} | specials
    backend = tokenizers.Tokenizer.from_str(json.dumps(stored))
    between = f" {_DELIMITER}" if predictor.task.kind == "entailment" else ""
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{_START} $A{between} {_EXTRACT}",  # transformers takes a pair with an empty second text for one text
        pair=f"{_START} $A{between} $B {_EXTRACT}",
        special_tokens=list(specials.items()),
    )
    path.write_text(backend.to_str(), "utf-8")

    pad_id = predictor.tokenizer.unknown_id or 0  # any will do: the head reads the last token that is not padding
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # OpenAIGPTTokenizer would put its own rules in place of ours
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": predictor.context,
        "pad_token": backend.id_to_token(pad_id),
        "padding_side": "right",
        "split_special_tokens": not predictor.tokenizer.transformers_ids,  # whether "<unk>" in a text is plain text
    }
    _write_json(folder / "tokenizer_config.json", settings)
    return pad_id


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
