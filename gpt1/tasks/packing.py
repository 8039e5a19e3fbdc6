from gpt1.tasks.predicting.packing import pack  # noqa: F401
