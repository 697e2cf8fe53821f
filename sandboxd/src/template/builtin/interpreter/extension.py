"""Runs inside IPython's kernel: a sandbox's variables, fresh random numbers, and E2B's forms of results."""

import functools
import gc
import json
import logging
import os
import random
import runpy
import ssl
import sys
from typing import Any

MAX_TABLE_ROWS = 10_000
# This folder stays off the path on which cells look for modules.
read_figure = runpy.run_path(f"{os.path.dirname(__file__)}/charts.py")["read_figure"]


def extend(shell: Any) -> None:
    def prepare() -> None:
        request = shell.kernel.get_parent().get("metadata", {})
        for name, value in request.pop("changes", {}).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if request.pop("reseed", False):
            random.seed()
            ssl.RAND_add(os.urandom(32), 32)
            if numpy := sys.modules.get("numpy.random"):
                numpy.seed()

    def with_e2b_forms(value: object, *args: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        forms, metadata = plain_forms(value, *args, **options)
        return {**forms, **e2b_forms(value)} if forms else forms, metadata

    plain_forms = shell.display_formatter.format
    shell.display_formatter.format = with_e2b_forms
    shell.events.register("pre_execute", prepare)
    shell.warm_up = warm_up
    shell.settle = functools.partial(settle, shell)
    # At its own level, the logger makes a record of each message, only for its handler to drop.
    shell.kernel.log.setLevel(logging.WARNING)
    show_images()


def show_images() -> None:
    """As on E2B, an image that is shown, or saved under a name, is a result. matplotlib saves its PNGs this way."""
    from IPython.display import display
    from PIL import ImageShow
    from PIL.Image import Image

    # Before any viewer that would need a desktop.
    ImageShow.register(ImageShow.IPythonViewer(), order=0)
    plain_save = Image.save

    @functools.wraps(plain_save)
    def save(image: Any, fp: object, *args: Any, **options: Any) -> None:
        plain_save(image, fp, *args, **options)
        if isinstance(fp, str | os.PathLike):
            display(image)

    Image.save = save


def e2b_forms(value: Any) -> dict[str, Any]:
    pandas = sys.modules.get("pandas")
    figures = sys.modules.get("matplotlib.figure")
    try:
        if figures and isinstance(value, figures.Figure):
            return chart_form(value)
        if pandas and isinstance(value, pandas.DataFrame) and len(value) <= MAX_TABLE_ROWS:
            columns = {str(name): column.to_json(orient="values", date_format="iso") for name, column in value.items()}
            return {"e2b/data": {name: json.loads(text) for name, text in columns.items()}}
        if type(value) in (dict, list):
            return {"application/json": json.loads(json.dumps(value, allow_nan=False, default=from_numpy))}
    except (TypeError, ValueError, OverflowError, RecursionError):
        return {}
    return {"text/plain": value} if type(value) is str else {}


def from_numpy(value: Any) -> object:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return value.tolist()
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def chart_form(figure: Any) -> dict[str, Any]:
    text = json.dumps(read_figure(figure), default=from_numpy)
    # JSON has no NaN, and a gap in a line is one.
    chart = json.loads(text, parse_constant=lambda _: None)
    return {"e2b/chart": chart} if chart else {}


def warm_up() -> None:
    """Loads what a first table and a first chart need, and leaves no name behind."""
    import matplotlib.pyplot
    import numpy.random
    import pandas

    table = pandas.DataFrame({"a": numpy.random.rand(2)})
    table.to_html()
    table.plot(title="a")
    matplotlib.pyplot.show()


def settle(shell: Any) -> None:
    """Forgets the cells that the server has rehearsed with, just before the template's snapshot."""
    # A reset also drops names that every module has. Without `__spec__`, multiprocessing cannot spawn.
    kept = {name: shell.user_ns[name] for name in ("__doc__", "__loader__", "__package__", "__spec__")}
    shell.reset()
    shell.push(kept, interactive=False)
    gc.freeze()
