"""The accuracy rule, and `gpt1 check`: each op against its reference on the user's own device."""

from gpt1_kernels.testing.accuracy import compare
from gpt1_kernels.testing.check import Result, advice, check_ops, quick_check

__all__ = ["Result", "advice", "check_ops", "compare", "quick_check"]
