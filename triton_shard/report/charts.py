"""The page's pictures, each as a data URL."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from triton_shard.report.history import History, Lane, Span

MOST_LANES = 48
_BLUE, _PALE, _GREY, _ORANGE, _RED = "#2b6cb0", "#90bbe8", "#a0aec0", "#dd8a1e", "#c53030"
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "svg.fonttype": "none",
    "font.family": "sans-serif",
}
_WIDE, _HALF = 11, 5.4
_SPANS_WORTH_DRAWING = 300  # Past this, a picture is smaller than the shapes.


@matplotlib.rc_context(_STYLE)
def over_time(history: History, values: Any, label: str, top: float | None = None) -> str:
    figure, axes = _new(_WIDE, 2.1)
    unit = _time_axis(axes, history)
    axes.stairs(values, history.edges / unit, fill=True, color=_PALE)
    axes.stairs(values, history.edges / unit, color=_BLUE, baseline=None)
    axes.set(ylabel=label, ylim=(0, top))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    return _url(figure)


def shown_lanes(history: History) -> list[Lane]:
    """Of too many, those with trouble come first, and then those that ended last."""

    def interest(lane: Lane) -> tuple[bool, float]:
        straggles = any(span.seconds > history.straggler_seconds for _, span in lane.shards)
        return lane.was_killed or bool(lane.server_failures) or straggles, sum(lane.life)

    return sorted(sorted(history.lanes, key=interest)[-MOST_LANES:], key=lambda lane: lane.life.start)


@matplotlib.rc_context(_STYLE)
def timeline(history: History) -> str:
    lanes = shown_lanes(history)
    figure, axes = _new(_WIDE, 0.8 + 0.28 * len(lanes))
    unit = _time_axis(axes, history)
    is_dense = sum(len(lane.shards) for lane in lanes) > _SPANS_WORTH_DRAWING

    def bars(spans: Sequence[Span], row: int, height: float, label: str, **style: Any) -> None:
        if spans:
            place = (row - height / 2, height)
            axes.broken_barh(np.array(spans) / unit, place, label=label, rasterized=is_dense, **style)

    def marks(times: Sequence[float], row: int, marker: str, label: str) -> None:
        if times:
            style = {"color": _RED, "clip_on": False, "rasterized": len(times) > 20}
            axes.plot(np.array(times) / unit, [row] * len(times), marker, label=label, **style)

    for row, lane in enumerate(lanes):
        spans = [span for _, span in lane.shards]
        axes.plot(np.cumsum(lane.life) / unit, [row, row], ":", color=_GREY, label="waiting", zorder=0)
        outline = {"edgecolor": "white", "linewidth": 0 if len(spans) > 100 else 0.8}
        bars(spans, row, 0.66, "shard", facecolor=_BLUE, **outline)
        bars([span for span in spans if span.seconds > history.straggler_seconds], row, 0.3, "straggler", color=_ORANGE)
        bars(lane.loading, row, 0.66, "loading", color=_GREY)
        marks(lane.server_failures, row, "v", "server failed")
        marks([sum(lane.life)] * lane.was_killed, row, "X", "worker lost")
    axes.set_yticks(range(len(lanes)), [lane.worker.split("-", 2)[-1][-18:] for lane in lanes])
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    legend = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    figure.legend(legend.values(), legend.keys(), loc="upper right", borderaxespad=0, ncols=len(legend), frameon=False)
    return _url(figure)


@matplotlib.rc_context(_STYLE)
def lengths(tokens: Sequence[int], label: str) -> str:
    figure, axes = _new(_HALF, 2.1)
    width = max(1, -(-(max(tokens) + 1) // 50))  # Whole tokens to a bar, or some bars would hold more values.
    axes.hist(tokens, np.arange(0, max(tokens) + width + 1, width) - 0.5, color=_BLUE)
    axes.set(xlabel=f"{label}: median {np.median(tokens):,.0f}, longest {max(tokens):,}", ylabel="results")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
    return _url(figure)


def _new(width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width, height), dpi=150)
    # Fixed margins, in inches, so that the time axes line up.
    left = 1.35 if width == _WIDE else 0.7
    figure.subplots_adjust(left / width, 0.45 / height, 1 - 0.1 / width, 1 - 0.3 / height)
    return figure, figure.subplots()


def _time_axis(axes: Any, history: History) -> int:
    """Returns the seconds in its unit."""
    total = history.edges[-1]
    unit, name = (3600, "hours") if total > 10_800 else (60, "minutes") if total > 300 else (1, "seconds")
    axes.set(xlim=(0, total / unit), xlabel=f"{name} in which a worker ran")
    return unit


def _url(figure: Figure) -> str:
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
