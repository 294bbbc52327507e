"""Draws Matplotlib figures without pyplot, so that it is safe in a training run or a server."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("Figures need matplotlib: pip install matplotlib")


def heat_maps(
    panels: Mapping[str, Tensor], title: str, axes: tuple[str, str] = ("query", "key"), columns: int = 6
) -> Figure:
    """Draws one matrix in each panel, with a scale of its own. `axes` names the rows and the columns."""
    require_matplotlib()
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    columns = max(1, min(columns, len(panels)))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(3.2 * columns, 2.8 * rows + 0.6), layout="constrained")
    for number, (name, values) in enumerate(panels.items(), start=1):
        plot = figure.add_subplot(rows, columns, number, title=name, ylabel=axes[0], xlabel=axes[1])
        figure.colorbar(plot.imshow(values.numpy(force=True), aspect="auto", interpolation="nearest", vmin=0))
        for axis in (plot.xaxis, plot.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
    figure.suptitle(title)
    return figure
