"""Parts of messages, and a console that is safe for users' text."""

import functools
import logging
import re
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

# Controls but tab and newline; the marks that reverse the direction of text; and the undecodable bytes of a file name.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def name_some(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:3])) + (f" and {len(items) - 3:,} more" if len(items) > 3 else "")


def gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def warn_once(message: str) -> None:
    """For what is met again at each pass over a corpus."""
    logging.getLogger(__name__).warning(message)


def printable(text: str) -> str:
    """With each character that a terminal would act on spelt out, as Python's `repr` spells it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class PlainConsole(Console):
    """Prints each string, in a table too, as it is: no markup, no emoji codes, and no terminal escapes."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:  # type: ignore[override]
        return super().render_str(printable(text), **options)
