"""Reads a matplotlib figure as E2B's `chart`.

E2B's own package reads lines, points and pies. It misses most box plots, and misreads bars that are all as high.
"""

import warnings
from collections.abc import Callable
from typing import Any

MAX_POINTS = 100_000


def read_figure(figure: Any) -> dict[str, Any] | None:
    points = sum(len(line.get_xydata()) for axes in figure.axes for line in axes.lines)
    points += sum(len(group.get_offsets()) for axes in figure.axes for group in axes.collections)
    if points > MAX_POINTS or not any(axes.has_data() for axes in figure.axes):
        return None
    # The package's warnings are not about the cell.
    with warnings.catch_warnings(action="ignore"):
        charts = [read_axes(axes) for axes in figure.axes]
    if len(charts) == 1:
        return charts[0]
    return {"type": "superchart", "title": figure.get_suptitle(), "elements": charts}


def read_axes(axes: Any) -> dict[str, Any]:
    from e2b_charts.charts.base import Chart2D
    from e2b_charts.main import get_chart_from_ax

    try:
        for kind, read in (("box_and_whisker", read_boxes), ("bar", read_bars)):
            for is_vertical in (True, False):
                if elements := read(axes, is_vertical):
                    chart: dict[str, Any] = Chart2D(ax=axes, type=kind).model_dump() | {"elements": elements}
                    return chart if is_vertical else with_axes_swapped(chart)
        return dict(get_chart_from_ax(axes).model_dump())
    except Exception:
        # What cannot be read as a chart still comes as a picture.
        return {"type": "unknown", "title": axes.get_title() or None, "elements": []}


def with_axes_swapped(chart: dict[str, Any]) -> dict[str, Any]:
    """In E2B's charts, x is the axis of the categories."""
    labels = {"x_label": chart["y_label"], "y_label": chart["x_label"]}
    return chart | labels | {"x_unit": chart["y_unit"], "y_unit": chart["x_unit"]}


def labeller(axes: Any, is_vertical: bool) -> Callable[[float], str]:
    """Names a place among the categories: by the nearest tick, unless matplotlib has chosen the ticks itself."""
    from matplotlib.category import StrCategoryLocator
    from matplotlib.ticker import FixedLocator

    axis = axes.xaxis if is_vertical else axes.yaxis
    labels = {tick: text.get_text() for tick, text in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)}
    if labels and isinstance(axis.get_major_locator(), StrCategoryLocator | FixedLocator):
        return lambda place: labels[min(labels, key=lambda tick: abs(tick - place))]
    return lambda place: labels.get(place) or f"{place:g}"


def read_bars(axes: Any, is_vertical: bool) -> list[dict[str, Any]]:
    orientation = "vertical" if is_vertical else "horizontal"
    groups = [group for group in axes.containers if getattr(group, "orientation", None) == orientation]
    label_at = labeller(axes, is_vertical)
    bars = []
    for number, group in enumerate(groups):
        # matplotlib's own names start with an underscore.
        name = f"Group {number}" if group.get_label().startswith("_") else group.get_label()
        for bar, value in zip(group, group.datavalues, strict=False):
            place = bar.get_center()[0 if is_vertical else 1]
            bars.append({"label": label_at(place), "group": name, "value": float(value)})
    return bars


def read_boxes(axes: Any, is_vertical: bool) -> list[dict[str, Any]]:
    """matplotlib draws each box's two whiskers, two caps and median in a row, and then its mean and its outliers."""
    # Each point is a place among the categories, and a value.
    lines = [(line.get_xydata() if is_vertical else line.get_xydata()[:, ::-1]).tolist() for line in axes.lines]
    label_at = labeller(axes, is_vertical)
    boxes: list[dict[str, Any]] = []
    for index, line in enumerate(lines):
        if box := read_box(lines[index : index + 5]):
            boxes.append({"label": label_at(line[0][0]), **box, "outliers": []})
        elif boxes and axes.lines[index].get_linestyle() == "None":
            last = boxes[-1]
            last["outliers"] = [value for _, value in line if not last["min"] <= value <= last["max"]]
    return boxes


def read_box(lines: list[list[list[float]]]) -> dict[str, float] | None:
    if len(lines) != 5 or any(len(line) != 2 for line in lines):
        return None
    (place, first_quartile), (_, lowest) = lines[0]
    (_, third_quartile), (_, highest) = lines[1]
    median = lines[4][0][1]
    has_whiskers = all(point[0] == place for line in lines[:2] for point in line)
    levels = [[value for _, value in line] for line in lines[2:]]
    if not has_whiskers or levels != [[lowest] * 2, [highest] * 2, [median] * 2] or lines[4][0] == lines[4][1]:
        return None
    return {
        "min": lowest,
        "first_quartile": first_quartile,
        "median": median,
        "third_quartile": third_quartile,
        "max": highest,
    }
