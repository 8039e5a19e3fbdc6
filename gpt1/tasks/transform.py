from gpt1.tasks.predicting.sequences import Encoded  # noqa: F401
