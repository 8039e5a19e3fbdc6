"""What the model returns: named tuples that also answer to names, as transformers' outputs do."""

from typing import Any, NamedTuple

from torch import Tensor

from gpt1.pickles import moved_from


class _ByName:
    """As a mapping, an output holds the fields that were built. As a tuple, it holds them all."""

    __slots__ = ()

    def __getitem__(self: Any, key: Any) -> Any:
        return dict(self.items())[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    def __contains__(self: Any, key: object) -> bool:
        return key in dict(self.items()) if isinstance(key, str) else tuple.__contains__(self, key)

    def items(self: Any) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in zip(self._fields, self, strict=True) if value is not None]

    def keys(self) -> list[str]:
        return [name for name, _ in self.items()]

    def values(self) -> list[Any]:
        return [value for _, value in self.items()]

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.items()).get(name, default)

    def to_tuple(self: Any) -> tuple[Any, ...]:
        """transformers' tuple: the fields that were built. Logits keep their slot in any case."""
        return tuple(
            value for name, value in zip(self._fields, self, strict=True) if value is not None or name == "logits"
        )


class _BackboneFields(NamedTuple):
    last_hidden_state: Tensor
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class _Fields(NamedTuple):
    loss: Tensor | None
    logits: Tensor | None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class BackboneOutput(_ByName, _BackboneFields):
    """`(last_hidden_state, hidden_states, attentions)`, with None for what was not built."""

    __slots__ = ()


class Output(_ByName, _Fields):
    """`(loss, logits, hidden_states, attentions)`, with None for what was not built."""

    __slots__ = ()


__getattr__ = moved_from(__name__)
