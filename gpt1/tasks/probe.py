from gpt1.tasks.predicting.scoring import zero_shot_probe  # noqa: F401
