"""The plots that the docs show."""

from typing import NamedTuple

from matplotlib.figure import Figure

from . import timing

_COLOURS = {"flash_scores": "#0b6fd6", "SDPA": "#555555", "FlexAttention": "#2a9d5c", "eager": "#d9541e"}


class Panel(NamedTuple):
    title: str
    unit: str
    points: dict[int, dict[str, float]]  # by tokens, then by contestant
    top: float | None = None


def draw(name: str, panels: list[Panel]) -> None:
    if not timing.writes_docs:
        return
    figure = Figure(figsize=(max(9, 3 * len(panels)), 3.2), layout="constrained")
    for plot, (title, unit, points, top) in zip(figure.subplots(1, len(panels)), panels):
        for contestant, colour in _COLOURS.items():
            if own := {tokens: each[contestant] for tokens, each in points.items() if contestant in each}:
                plot.plot(own.keys(), own.values(), "o-", color=colour, label=contestant, markersize=4)
        plot.set(title=title, xlabel="tokens", ylabel=unit, xscale="log", ylim=(0, top))
        plot.set_xticks(list(points), [f"{tokens // 1024}k" if tokens >= 1024 else str(tokens) for tokens in points])
        plot.minorticks_off()
        plot.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(timing.PAGE.with_name(f"{name}.png"), dpi=110, metadata={"Software": None})
