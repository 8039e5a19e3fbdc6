"""transformers' models on the fused ops, and what its libraries expect of `gpt1.GPT`.

`backbone.py` and `heads.py` hold what all families share. A family's file says where its weights lie and which settings
the kernels cover. transformers is optional, and imported on the first call.
"""

import importlib
from typing import TypeVar

from torch import nn

from gpt1.hf.hub_kernels import remove_hub_kernels
from gpt1.hf.subclass import FUSED, Fused

_Model = TypeVar("_Model", bound=nn.Module)
_FAMILIES = ("openai_gpt", "gpt2", "bert", "distilbert")


def fuse(model: _Model, *, return_logits: bool | None = None, skip_padding: bool | None = None) -> _Model:
    """Move a transformers model to the fused ops, in place, and return it.

    Its parameters, state dict, arguments and outputs stay as they are. What the kernels do not cover runs on
    transformers' own code, with one notice.

    Args:
        model: A GPT-1, GPT-2, BERT, RoBERTa, XLM-RoBERTa or DistilBERT with any head, or a module that holds one.
        return_logits: In training mode and with labels, a language model's `logits` are None, as the fused loss never
            builds them. True builds them in every call. A single call takes this keyword too.
        skip_padding: By default padded positions are not computed, and their outputs are zeros. Pass False if your
            own code reads them. transformers' heads get those that they read either way.

    Raises:
        TypeError: If the model holds none of these architectures.
    """
    from gpt1.hf.backbone import Backbone

    for family in _FAMILIES:
        importlib.import_module(f"gpt1.hf.{family}")
    backbones = tuple(stock for stock, fused in FUSED.items() if issubclass(fused, Backbone))

    def is_backbone(module: object) -> bool:
        return type(module) in backbones or isinstance(module, Backbone)

    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(map(is_backbone, modules)):
        raise TypeError(
            f"fuse needs a model that holds one of transformers' {', '.join(kind.__name__ for kind in backbones)}, "
            f"not a subclass of it; {type(model).__name__} holds none"
        )
    if skip_padding is None and any(_may_read_padding(module) for module in modules):
        skip_padding = False
    for module in modules:
        if is_backbone(module) or any(map(is_backbone, module.children())):
            # A subclass of the same name survives copying, pickling and DataParallel; a patched `forward` would not.
            module.__class__ = FUSED.get(type(module), type(module))
            remove_hub_kernels(module)
            if isinstance(module, Fused):
                module.prepare(return_logits=return_logits, skip_padding=skip_padding)
    return model


def _may_read_padding(module: nn.Module) -> bool:
    """Question answering ranks the padded positions too, and ColBERT's expanded queries are made of them.

    Our heads ask for the padded positions that they read, which a user's subclass of transformers' head cannot.
    """
    is_subclass = isinstance(module, tuple(FUSED)) and type(module) not in FUSED and not isinstance(module, Fused)
    return is_subclass or hasattr(module, "qa_outputs") or bool(getattr(module, "query_expansion", None))
