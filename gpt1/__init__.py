"""GPT-1 on fused Triton kernels."""

from gpt1.config import Config
from gpt1.model import GPT

__all__ = ["GPT", "Config"]
