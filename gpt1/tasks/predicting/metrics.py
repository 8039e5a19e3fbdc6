"""The paper's metrics, as fractions. One that is undefined, as a correlation with a constant is, counts as 0."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpt1.tasks.task import Example, Prediction


def class_scores(truth: ArrayLike, predicted: ArrayLike, classes: int) -> dict[str, float]:
    """F1 is that of class 1 where there are two classes, and otherwise the mean over those that occur."""
    truth, predicted = np.asarray(truth), np.asarray(predicted)
    actual, claimed, hits = (
        np.bincount(values, minlength=classes).astype(float) for values in (truth, predicted, truth[truth == predicted])
    )
    total = actual.sum()
    f1 = 2 * hits / np.maximum(actual + claimed, 1)
    spread = np.sqrt((total**2 - actual @ actual) * (total**2 - claimed @ claimed))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[1] if classes == 2 else f1[actual + claimed > 0].mean()),
        "matthews": float((hits.sum() * total - actual @ claimed) / spread) if spread else 0.0,
    }


def regression_scores(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    truth, predicted = np.asarray(truth, float), np.asarray(predicted, float)
    return {"pearson": _correlation(truth, predicted), "spearman": _correlation(_ranks(truth), _ranks(predicted))}


def _correlation(x: NDArray, y: NDArray) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) > 0 and np.ptp(y) > 0 else 0.0


def _ranks(values: NDArray) -> NDArray:
    """Ties share the mean of their ranks."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[place]


def per_class(
    labels: Sequence[str], examples: Sequence[Example], predictions: Sequence[Prediction]
) -> dict[str, dict[str, Any]]:
    """By true class. `predicted` is its row of the confusion matrix. A share of nothing counts as 0."""
    pairs = Counter((one.label, prediction.label) for one, prediction in zip(examples, predictions, strict=True))
    claimed = Counter(prediction.label for prediction in predictions)
    classes = {}
    for label in labels:
        row = {other: pairs[label, other] for other in labels}
        hits, actual = row[label], sum(row.values())
        classes[label] = {
            "examples": actual,
            "precision": hits / max(claimed[label], 1),
            "recall": hits / max(actual, 1),
            "f1": 2 * hits / max(actual + claimed[label], 1),
            "predicted": row,
        }
    return classes
