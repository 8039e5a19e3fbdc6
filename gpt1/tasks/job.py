from gpt1.tasks.finetuning.job import TaskJob  # noqa: F401
