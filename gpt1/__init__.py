"""GPT-1 on fused Triton kernels."""

from gpt1 import tasks
from gpt1.gpt import GPT
from gpt1.hf import fuse
from gpt1.model import Config
from gpt1.tokenizer import Tokenizer
from gpt1.training.graph import GraphedStep
from gpt1.training.optimizer import AdamW
from gpt1.training.pretraining import pretrain
from gpt1.version import __version__

__all__ = ["GPT", "AdamW", "Config", "GraphedStep", "Tokenizer", "__version__", "fuse", "pretrain", "tasks"]
