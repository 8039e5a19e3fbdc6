"""How a class of ours stands in for one of transformers', with the same name and the same arguments."""

import functools
import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from gpt1.model.inputs import find_documents

FUSED: dict[type, type] = {}  # for each of transformers' classes, ours
# Flash attention's form. The bounds of the keys repeat those of the queries, and the lengths follow from them.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
PACKING = frozenset(("seq_idx", *_BOUNDS))


class Fused:
    """A class whose last base is transformers' own gets that one's `forward` signature, and is listed in `FUSED`.

    It keeps the name because transformers writes that into `architectures`, and the signature because `Trainer` and
    `generate` read it. `run` gets the arguments as one dict, as their order differs between families and releases.
    """

    added_arguments: Sequence[str] = ("document_ids",)
    supports_gradient_checkpointing = True
    stock_forward: Callable[..., Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        stock: Any = cls.__bases__[-1]
        if not stock.__module__.startswith("transformers."):
            return
        signature = inspect.Signature(parameters_of(stock.forward, add=cls.added_arguments))
        _, *names = (name for name, each in signature.parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD)

        @functools.wraps(stock.forward, updated=())
        def forward(self: Fused, *args: Any, **kwargs: Any) -> Any:
            if len(args) > len(names):
                raise TypeError(f"forward takes {len(names)} positional arguments, not {len(args)}")
            return self.run(dict(**dict(zip(names, args, strict=False)), **kwargs))

        forward.__signature__ = signature  # type: ignore[attr-defined]
        cls.forward, cls.stock_forward = forward, staticmethod(stock.forward)  # type: ignore[attr-defined]
        FUSED[stock] = cls

    def prepare(self, *, return_logits: bool | None, skip_padding: bool | None) -> None:
        """Take the options of `fuse`."""

    def run(self, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def setting(self: Any, arguments: dict[str, Any], name: str) -> Any:
        """As the call gives it, or else as the config does."""
        return getattr(self.config, name, None) if arguments.get(name) is None else arguments[name]


class View:
    """A model with some attributes replaced, to run transformers' own `forward` on."""

    def __init__(self, model: Any, **parts: Any) -> None:
        self._model, self._parts = model, parts

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._model, name)


def parameters_of(forward: Callable[..., Any], *, add: Sequence[str], drop: Sequence[str] = ()) -> list[Parameter]:
    """Those of `forward`, more keywords, and `**kwargs`. `Trainer` drops a column that a signature does not name."""
    own = inspect.signature(forward).parameters.values()
    kept = [each for each in own if each.kind != Parameter.VAR_KEYWORD and each.name not in drop]
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in add]
    return [*kept, *added, Parameter("kwargs", Parameter.VAR_KEYWORD)]


def continues_cache(arguments: dict[str, Any]) -> bool:
    return arguments.get("cache") is not None or arguments.get("past_key_values") is not None


def pop_documents(arguments: dict[str, Any]) -> Tensor | None:
    """Take `document_ids` out of the arguments, whether it is there by that name, as `seq_idx` or as bounds."""
    document_ids, seq_idx, bounds, *_ = [arguments.pop(name, None) for name in ("document_ids", "seq_idx", *_BOUNDS)]
    if document_ids is not None or bounds is None:
        return seq_idx if document_ids is None else document_ids
    embeds, mask = arguments.get("inputs_embeds"), arguments.get("attention_mask")
    tokens = arguments.get("input_ids") if embeds is None else embeds[..., 0]
    if tokens is None:
        return None
    # The bounds count real tokens through the whole batch.
    real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
    return torch.searchsorted(bounds.long(), real.flatten().cumsum(0)).view(real.shape)


def take_documents(arguments: dict[str, Any]) -> Tensor | None:
    """The packed documents, however the call marks them, by its positions too."""
    documents = pop_documents(arguments)
    if continues_cache(arguments):
        return documents
    return find_documents(documents, arguments.get("position_ids"), arguments.get("attention_mask"))
