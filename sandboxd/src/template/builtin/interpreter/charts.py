"""Reads a matplotlib figure as E2B's `chart`.

E2B's own package reads the axes' labels and units. It misses or misreads too many plots, such as pandas'
time series, seaborn's lines, most box plots, and bars that are all as high.
"""

import datetime
import math
import warnings
from collections.abc import Callable
from typing import Any

MAX_POINTS = 100_000

Chart = dict[str, Any]


def read_figure(figure: Any) -> Chart | None:
    plots = [axes for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    points = sum(len(line.get_xydata()) for axes in plots for line in axes.lines)
    points += sum(len(group.get_offsets()) for axes in plots for group in axes.collections)
    if points > MAX_POINTS or not plots:
        return None
    # The libraries' warnings are not about the cell.
    with warnings.catch_warnings(action="ignore"):
        charts = [read_axes(axes) for axes in plots]
    if len(charts) == 1:
        return charts[0] | {"title": charts[0]["title"] or figure.get_suptitle() or None}
    return {"type": "superchart", "title": figure.get_suptitle(), "elements": charts}


def read_axes(axes: Any) -> Chart:
    try:
        # The coordinates of a polar or 3D plot are not an x and a y.
        chart = read_flat_axes(axes) if axes.name == "rectilinear" else None
    except Exception:
        # What cannot be read as a chart still comes as a picture.
        chart = None
    title = axes.get_title() or axes.get_title("left") or axes.get_title("right") or None
    return (chart or {"type": "unknown", "elements": []}) | {"title": title}


def read_flat_axes(axes: Any) -> Chart | None:
    from e2b_charts.charts.base import Chart2D
    from matplotlib.patches import Wedge

    if wedges := [patch for patch in axes.patches if isinstance(patch, Wedge)]:
        return read_pie(wedges)
    labels: Chart = Chart2D(ax=axes, type="unknown").model_dump()
    for kind, read in (("box_and_whisker", read_boxes), ("bar", read_bars)):
        for is_vertical in (True, False):
            if elements := read(axes, is_vertical):
                chart = labels | {"type": kind, "elements": elements}
                return chart if is_vertical else with_axes_swapped(chart)
    if series := read_series(axes):
        return labels | series | read_scale(axes.xaxis) | read_scale(axes.yaxis)
    return None


def read_pie(wedges: list[Any]) -> Chart:
    slices = []
    for wedge in wedges:
        # The digits beyond these are only the noise of a subtraction.
        angle = round(abs(float(wedge.theta2 - wedge.theta1)), 4)
        slices.append({"label": wedge.get_label(), "angle": angle, "radius": float(wedge.r)})
    return {"type": "pie", "elements": slices}


def names_of(axes: Any, artists: list[Any], noun: str) -> list[str]:
    """Each artist's own label, or else its entry in the legend, or else the noun and a number."""
    # matplotlib's own labels start with an underscore.
    own = [None if artist.get_label().startswith("_") else artist.get_label() for artist in artists]
    legend = axes.get_legend()
    if legend and not any(own) and len(legend.get_texts()) == len(artists):
        return [text.get_text() for text in legend.get_texts()]
    return [name or f"{noun} {number}" for number, name in enumerate(own)]


def date_reader(axis: Any) -> Callable[[float], str] | None:
    """Turns a place on an axis of dates into ISO 8601. `None` for any other axis."""
    from matplotlib import dates

    kind = type(axis.get_converter())
    # On the axis of a regular time series, pandas counts periods and not days.
    if kind.__name__ == "PeriodConverter":
        import pandas

        return lambda place: str(pandas.Period(ordinal=round(place), freq=axis.freq).to_timestamp().isoformat())
    if issubclass(kind, dates.DateConverter) or kind.__name__ == "_SwitchableDateConverter":
        return lambda place: str(dates.num2date(place).isoformat())
    return None


def value_reader(axis: Any) -> Callable[[float], str | float]:
    """Turns a place on an axis into a date, a category or a number."""
    from matplotlib.category import StrCategoryConverter

    if read_date := date_reader(axis):
        return lambda place: read_date(place) if math.isfinite(place) else place
    if isinstance(axis.get_converter(), StrCategoryConverter):
        name_at = labeller(axis)
        return lambda place: name_at(place) if place.is_integer() else place
    return float


def read_scale(axis: Any) -> Chart:
    from matplotlib.category import StrCategoryConverter

    ticks = [float(tick) for tick in axis.get_ticklocs()]
    labels = [text.get_text() for text in axis.get_ticklabels()]
    read_date = date_reader(axis)
    has_named_places = len(ticks) > 1 and all(
        tick == number and label != str(number) for number, (tick, label) in enumerate(zip(ticks, labels, strict=False))
    )
    scale = axis.get_scale()
    if read_date:
        scale = "datetime"
    elif isinstance(axis.get_converter(), StrCategoryConverter) or (scale == "linear" and has_named_places):
        scale = "categorical"
    return {
        f"{axis.axis_name}_ticks": [read_date(tick) for tick in ticks] if read_date else ticks,
        f"{axis.axis_name}_tick_labels": labels,
        f"{axis.axis_name}_scale": scale,
    }


def read_series(axes: Any) -> Chart | None:
    """The lines, or the groups of points. Where there are both, the kind that was drawn later only adorns the other."""
    from matplotlib.collections import PathCollection
    from matplotlib.container import ErrorbarContainer

    caps = [cap for group in axes.containers if isinstance(group, ErrorbarContainer) for cap in group.lines[1]]
    # A rule across the plot has other coordinates, and seaborn's samples for the legend have no points.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    lines = [line for line in lines if line not in caps]
    clouds = [group for group in axes.collections if isinstance(group, PathCollection) and len(group.get_offsets())]
    first = next((artist for artist in axes.get_children() if artist in lines or artist in clouds), None)
    if first is None:
        return None
    if first in lines:
        kind, names = "line", names_of(axes, lines, "Line")
        series = [read_line(axes, line) for line in lines]
    else:
        kind, names = "scatter", names_of(axes, clouds, "Group")
        series = [read_cloud(axes, cloud) for cloud in clouds]
    elements = [{"label": name, "points": points} for name, points in zip(names, series, strict=True)]
    return {"type": kind, "elements": elements}


def read_line(axes: Any, line: Any) -> list[tuple[object, object]]:
    places = line.get_xydata()
    xs = read_values(axes.xaxis, line.get_xdata(), places[:, 0].tolist())
    ys = read_values(axes.yaxis, line.get_ydata(), places[:, 1].tolist())
    return list(zip(xs, ys, strict=True))


def read_values(axis: Any, given: Any, places: list[float]) -> list[object]:
    """A date keeps the form in which the cell gave it, with its time zone or without one."""
    import numpy

    read = value_reader(axis)
    values: list[object] = []
    for value, place in zip(given, places, strict=True):
        if isinstance(value, datetime.date) and math.isfinite(place):
            values.append(value.isoformat())
        elif isinstance(value, numpy.datetime64) and math.isfinite(place):
            values.append(value.astype("datetime64[us]").item().isoformat())
        else:
            values.append(read(place))
    return values


def read_cloud(axes: Any, cloud: Any) -> list[tuple[object, object]]:
    import numpy

    read_x = value_reader(axes.xaxis)
    read_y = value_reader(axes.yaxis)
    places = numpy.ma.filled(cloud.get_offsets().astype(float), math.nan).tolist()
    return [(read_x(x), read_y(y)) for x, y in places]


def with_axes_swapped(chart: Chart) -> Chart:
    """In E2B's charts, x is the axis of the categories."""
    labels = {"x_label": chart["y_label"], "y_label": chart["x_label"]}
    return chart | labels | {"x_unit": chart["y_unit"], "y_unit": chart["x_unit"]}


def labeller(axis: Any) -> Callable[[float], str]:
    """Names a place among the categories: by the nearest tick, unless matplotlib has chosen the ticks itself."""
    from matplotlib.category import StrCategoryLocator
    from matplotlib.ticker import FixedLocator

    labels = {tick: text.get_text() for tick, text in zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=False)}
    if labels and isinstance(axis.get_major_locator(), StrCategoryLocator | FixedLocator):
        return lambda place: labels[min(labels, key=lambda tick: abs(tick - place))]
    return date_reader(axis) or (lambda place: f"{place:.12g}")


def read_bars(axes: Any, is_vertical: bool) -> list[dict[str, Any]]:
    orientation = "vertical" if is_vertical else "horizontal"
    groups = [group for group in axes.containers if getattr(group, "orientation", None) == orientation]
    label_at = labeller(axes.xaxis if is_vertical else axes.yaxis)
    bars = []
    for name, group in zip(names_of(axes, groups, "Group"), groups, strict=True):
        for bar, value in zip(group, group.datavalues, strict=False):
            place = bar.get_center()[0 if is_vertical else 1]
            bars.append({"label": label_at(place), "group": name, "value": float(value)})
    return bars


def read_boxes(axes: Any, is_vertical: bool) -> list[dict[str, Any]]:
    """matplotlib draws each box's two whiskers, any caps and its median in a row, and then its mean and outliers."""
    # Each point is a place among the categories, and a value.
    lines = [(line.get_xydata() if is_vertical else line.get_xydata()[:, ::-1]).tolist() for line in axes.lines]
    label_at = labeller(axes.xaxis if is_vertical else axes.yaxis)
    boxes: list[dict[str, Any]] = []
    for index, line in enumerate(lines):
        if box := read_box(lines[index : index + 5]) or read_box(lines[index : index + 3]):
            boxes.append({"label": label_at(line[0][0]), **box, "outliers": []})
        elif boxes and axes.lines[index].get_linestyle() == "None":
            last = boxes[-1]
            last["outliers"] = [value for _, value in line if not last["min"] <= value <= last["max"]]
    return boxes


def read_box(lines: list[list[list[float]]]) -> dict[str, float] | None:
    if len(lines) not in (3, 5) or any(len(line) != 2 for line in lines):
        return None
    (place, first_quartile), (_, lowest) = lines[0]
    (_, third_quartile), (_, highest) = lines[1]
    median = lines[-1][0][1]
    has_whiskers = all(point[0] == place for line in lines[:2] for point in line)
    levels = [[value for _, value in line] for line in lines[2:]]
    caps = [[lowest] * 2, [highest] * 2] if len(lines) == 5 else []
    is_across = lines[-1][0][0] < place < lines[-1][1][0] and first_quartile <= median <= third_quartile
    if not has_whiskers or not is_across or levels != [*caps, [median] * 2]:
        return None
    return {
        "min": lowest,
        "first_quartile": first_quartile,
        "median": median,
        "third_quartile": third_quartile,
        "max": highest,
    }
