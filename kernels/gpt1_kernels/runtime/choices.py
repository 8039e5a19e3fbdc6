"""The tuning choices of this process. With the same choices on the same hardware, results repeat bit for bit."""

from collections.abc import Mapping
from typing import Any

Config = dict[str, int]  # a kernel's tuned constants, and Triton's launch options

chosen: dict[str, Config] = {}  # by hardware, kernel and variant
plans: dict[tuple[Any, ...], Any] = {}  # launches that are ready to repeat; each was made from a choice


def tuning_choices() -> dict[str, Config]:
    """The choices made so far, ready for JSON."""
    return {variant: dict(config) for variant, config in chosen.items()}


def restore_tuning(choices: Mapping[str, Config]) -> None:
    """Use these in place of timing. Choices for other hardware, or that are no longer candidates, are passed over."""
    chosen.update({variant: dict(config) for variant, config in choices.items()})
    plans.clear()
