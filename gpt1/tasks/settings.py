from gpt1.tasks.finetuning.settings import Settings  # noqa: F401
