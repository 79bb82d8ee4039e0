"""A run's losses, as a table and as a plot."""

import io
from collections.abc import Sequence

import numpy as np

TABLE, PLOT = "adapter_losses.csv", "adapter_losses.png"
_MEANS = 50  # How many points the smoothed line has, in a run long enough to need one.


def table(losses: Sequence[float], rates: Sequence[float]) -> bytes:
    rows = (f"{step},{loss!r},{rate!r}\n" for step, (loss, rate) in enumerate(zip(losses, rates, strict=True), start=1))
    return ("step,loss,learning_rate\n" + "".join(rows)).encode()


def plot(losses: Sequence[float], before: float, after: float) -> bytes:
    """A PNG. Raises ImportError without matplotlib."""
    from matplotlib.figure import Figure  # Unlike pyplot, this needs no display and keeps no global state.
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    points = np.column_stack([np.arange(1, len(losses) + 1), losses])
    if len(points) < 4 * _MEANS:
        axes.plot(*points.T, ".-", color="C0", linewidth=1, label="each step")
    else:
        axes.plot(*points.T, color="C0", linewidth=0.5, alpha=0.35, label="each step")
        means = np.array([part.mean(axis=0) for part in np.array_split(points, _MEANS)])
        axes.plot(*means.T, color="C0", label=f"mean of {round(len(points) / _MEANS):,} steps")
    axes.plot([0, len(losses)], [before, after], "D", color="C1", label="held out")
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
