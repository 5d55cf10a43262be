"""The run's `curve.png`."""

from pathlib import Path

from machin import rng
from machin.checkpoint.storage import reporting
from machin.engine import Callback, State
from machin.engine.callbacks.metrics import read_metrics
from machin.engine.layout import CURVE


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
    from matplotlib.figure import Figure  # not pyplot, which would pick a window system
    from matplotlib.ticker import EngFormatter

    rows = read_metrics(run)
    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for key, label, style in (("return", "training", "-"), ("eval_return", "evaluation", "o-")):
        if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
            steps, values = zip(*points, strict=True)
            axes.plot(steps, values, style if len(points) > 1 else "o", label=label, markersize=4)
    if axes.lines:
        axes.legend(frameon=False)
    else:
        axes.text(0.5, 0.5, "No episode has ended yet", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel="Environment steps", ylabel="Mean return per episode")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(run / CURVE)
