"""Parts of one-line error messages."""

from collections.abc import Sequence


def name_some(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:3])) + (f" and {len(items) - 3:,} more" if len(items) > 3 else "")


def gist(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
