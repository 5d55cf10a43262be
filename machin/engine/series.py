"""One metric over a run's steps, and its median and range over several runs."""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

Series = list[tuple[float, float]]
"""Steps in rising order, each with its value."""


class Point(NamedTuple):
    step: float
    median: float
    low: float
    high: float
    runs: int


def series_of(rows: Iterable[Mapping[str, Any]], metric: str) -> Series:
    """The rows of `metrics.jsonl` in which `metric` is a finite number."""
    values = {row["step"]: row.get(metric) for row in rows}
    return [
        (step, float(value))
        for step, value in sorted(values.items())
        if isinstance(value, int | float) and math.isfinite(value)
    ]


def summarize(runs: Sequence[Series], ends: Sequence[float] | None = None) -> list[Point]:
    """A point at each step by which every run has logged again. Nothing is interpolated.

    A run gives the mean of what it logged since the point before, and nothing past its end: the
    step that it has reached, whether or not it logged this metric there.
    """
    points = []
    remaining = list(zip(map(deque, runs), ends or [math.inf] * len(runs), strict=True))
    while remaining := [(series, end) for series, end in remaining if series]:
        step = max(series[0][0] for series, _ in remaining)
        remaining = [(series, end) for series, end in remaining if end >= step]
        values = [fmean(_take(series, step)) for series, _ in remaining]
        points.append(Point(step, median(values), min(values), max(values), len(values)))
    return points


def _take(series: deque[tuple[float, float]], until: float) -> Iterable[float]:
    while series and series[0][0] <= until:
        yield series.popleft()[1]
