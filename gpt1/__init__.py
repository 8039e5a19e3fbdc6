"""GPT-1 on fused Triton kernels."""

from gpt1.config import Config
from gpt1.model import GPT
from gpt1.tokenizer import Tokenizer

__all__ = ["GPT", "Config", "Tokenizer"]
