"""The run's `curve.png`."""

from pathlib import Path

from machin import rng
from machin.checkpoint.storage import reporting
from machin.engine import Callback, State
from machin.engine.callbacks.metrics import read_metrics
from machin.engine.charts import Curve, Panel, save_chart
from machin.engine.layout import CURVE
from machin.engine.series import series_of, summarize

RETURNS = {"training": "return", "evaluation": "eval_return"}


class CurveCallback(Callback):
    """Draws the returns in `metrics.jsonl` whenever `fit` ends, however it ends."""

    every_rank = False

    def __init__(self, title: str) -> None:
        self._title = title
        self._began = False

    def on_fit_begin(self, state: State) -> None:
        self._began = True

    def on_cleanup(self, state: State) -> None:
        if self._began and state.out is not None:
            self._began = False
            with rng.fenced(), reporting(f"{CURVE} cannot be drawn in {state.out}"):
                draw(state.out, self._title)


def draw(run: Path, title: str) -> None:
    rows = read_metrics(run)
    curves = [Curve(label, summarize([series_of(rows, key)])) for label, key in RETURNS.items()]
    save_chart([Panel(title, curves)], run / CURVE)
