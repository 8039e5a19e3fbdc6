"""Tiny models of the BERT family, and batches for each head."""

import pytest
import torch

from tests.model.support import scramble

FAMILIES = ["Bert", "Roberta", "XLMRoberta", "DistilBert"]
VOCAB = 61
_BERT = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
_DISTILBERT = {
    "dim": 32,
    "n_heads": 2,
    "hidden_dim": 48,
    **dict.fromkeys(("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"), 0.0),
}


def tiny_encoder(name, layers=2, **settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = _DISTILBERT | {"n_layers": layers} if "Distil" in name else _BERT | {"num_hidden_layers": layers}
    pad = int("Roberta" in name)
    return scramble(
        kind(kind.config_class(vocab_size=VOCAB, max_position_embeddings=24, pad_token_id=pad, **sizes | settings))
    )


def masked_batch(device=None, pad=0, repeats=1):
    """A full row, one padded on the right, one on the left, and one with holes."""
    rows = [[1] * 8, [1] * 5 + [0] * 3, [0] * 4 + [1] * 4, [1, 0, 0, 1, 1, 0, 1, 0]]
    mask = torch.tensor(rows * repeats, device=device)
    return {"input_ids": torch.randint_like(mask, 2, VOCAB).masked_fill(mask == 0, pad), "attention_mask": mask}


def batch_for(name, device=None, repeats=1):
    """With that class's labels, some of them at padded positions."""
    batch = masked_batch(device, pad=int("Roberta" in name), repeats=repeats)
    ids = batch["input_ids"]
    if "Distil" not in name:
        batch["token_type_ids"] = torch.randint_like(ids, 2)
    unlabelled, of_rows = (
        torch.arange(ids.numel(), device=device).view_as(ids) % 3 > 0,
        torch.randint_like(ids[:, 0], 2),
    )
    if "MaskedLM" in name or "PreTraining" in name:
        batch["labels"] = torch.randint_like(ids, VOCAB).masked_fill(unlabelled, -100)
        return batch | ({"next_sentence_label": of_rows} if "PreTraining" in name else {})
    if "Token" in name:
        return batch | {"labels": torch.randint_like(ids, 2).masked_fill(unlabelled, -100)}
    if "Choice" in name:
        return {name: value.view(-1, 2, 8) for name, value in batch.items()} | {"labels": of_rows[::2]}
    if "Question" in name:
        return batch | {"start_positions": of_rows + 3, "end_positions": of_rows + 4}
    return batch if name.endswith("Model") else batch | {"labels": of_rows}


def save_with_tokenizer(model, folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "on", "a", "mat"]
    tokenizer = pytest.importorskip("transformers").BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    for each in (model, tokenizer):
        each.save_pretrained(folder)
    return str(folder)
