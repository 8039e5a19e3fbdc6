import math

import pytest

from gpt1.tasks.predicting.metrics import class_scores, regression_scores


def test_two_classes():
    hits, misses, false_alarms, rejections = 6, 2, 1, 3
    truth = [1] * (hits + misses) + [0] * (false_alarms + rejections)
    predicted = [1] * hits + [0] * misses + [1] * false_alarms + [0] * rejections
    expected = {"accuracy": 9 / 12, "f1": 12 / 15, "matthews": (6 * 3 - 2 * 1) / math.sqrt(8 * 4 * 7 * 5)}
    assert class_scores(truth, predicted, 2) == pytest.approx(expected)


def test_more_classes_of_which_one_never_occurs():
    expected = {"accuracy": 4 / 6, "f1": (1 / 2 + 4 / 5 + 2 / 3) / 3, "matthews": 12 / math.sqrt(24 * 22)}
    assert class_scores([0, 0, 1, 1, 2, 2], [0, 1, 1, 1, 2, 0], 4) == pytest.approx(expected)


def test_correlations_with_a_tie():
    expected = {"pearson": 15 / math.sqrt(5 * 54), "spearman": 4.5 / math.sqrt(5 * 4.5)}
    assert regression_scores([1, 2, 3, 4], [1, 1, 4, 10]) == pytest.approx(expected)


def test_what_is_undefined_counts_as_zero():
    assert class_scores([0, 1], [0, 0], 2) == {"accuracy": 0.5, "f1": 0, "matthews": 0}
    assert regression_scores([1, 2], [3, 3]) == {"pearson": 0, "spearman": 0}
