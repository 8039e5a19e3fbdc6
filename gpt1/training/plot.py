"""A run's curves, drawn from its metrics.jsonl."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from gpt1.io import atomic
from gpt1.training.monitor import METRICS, read_metrics

ZERO_SHOT = "zero_shot_"  # begins the name of each zero-shot score in metrics.jsonl
_MAX_POINTS = 500  # a longer curve is averaged over groups of steps


@contextmanager
def chart(path: Path, xlabel: str, *ylabels: str) -> Iterator[Any]:
    """Yield matplotlib axes, or an array of them for several `ylabels`, and save them with legends."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.5 + 2.5 * len(ylabels)), layout="constrained")
    yield figure.subplots(len(ylabels), sharex=True)
    for axes, ylabel in zip(figure.axes, ylabels, strict=True):
        axes.set(xlabel=xlabel, ylabel=ylabel, axisbelow=True)
        axes.grid(alpha=0.3)
        axes.label_outer()
        if axes.has_data():
            axes.legend()
    with atomic.write_file(path) as scratch:
        figure.savefig(scratch, dpi=120)


def plot_log(path: Path, panels: Mapping[str, Sequence[str]]) -> None:
    """Draw the metrics.jsonl that lies beside `path`. `panels` maps each y label to its figures' names, or globs.

    A panel that has no figure is left out, and with no panel there is no file.
    """
    curves: dict[str, list[tuple[int, float]]] = {}
    for figures, _ in read_metrics(path.with_name(METRICS)):
        for name, value in figures.items():
            if value is not None:
                curves.setdefault(name, []).append((figures["step"], value))
    found = {label: [name for glob in panels[label] for name in curves if fnmatchcase(name, glob)] for label in panels}
    if labels := [label for label in found if found[label]]:
        with chart(path, "step", *labels) as all_axes:
            for axes, label in zip(np.ravel(all_axes), labels, strict=True):
                for name in found[label]:
                    groups = np.array_split(np.array(curves[name]), min(len(curves[name]), _MAX_POINTS))
                    means = np.transpose([group.mean(0) for group in groups])
                    axes.plot(*means, "o-" if len(groups) <= 50 else "-", label=name, linewidth=1, markersize=3)
