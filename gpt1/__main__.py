"""`python -m gpt1`, which is also how torchrun starts it."""

from gpt1.cli import main

main()
