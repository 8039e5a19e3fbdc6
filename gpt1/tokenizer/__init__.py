"""GPT-1's tokenizer: words by the 2018 rules, then byte-pair merges, on the `tokenizers` library."""

from gpt1.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
