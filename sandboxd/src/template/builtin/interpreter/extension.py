"""Runs inside IPython's kernel: a sandbox's variables, fresh random numbers, and E2B's forms of results."""

import json
import os
import random
import sys
from typing import Any

MAX_TABLE_ROWS = 10_000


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
            if numpy := sys.modules.get("numpy.random"):
                numpy.seed()

    def with_e2b_forms(value: object, *args: Any, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        forms, metadata = plain_forms(value, *args, **options)
        return {**forms, **e2b_forms(value)} if forms else forms, metadata

    plain_forms = shell.display_formatter.format
    shell.display_formatter.format = with_e2b_forms
    shell.events.register("pre_execute", prepare)
    shell.warm_up = warm_up


def e2b_forms(value: Any) -> dict[str, Any]:
    pandas = sys.modules.get("pandas")
    try:
        if pandas and isinstance(value, pandas.DataFrame) and len(value) <= MAX_TABLE_ROWS:
            columns = {str(name): column.to_json(orient="values", date_format="iso") for name, column in value.items()}
            return {"e2b/data": {name: json.loads(text) for name, text in columns.items()}}
        if type(value) in (dict, list):
            return {"application/json": json.loads(json.dumps(value, allow_nan=False))}
    except (TypeError, ValueError, OverflowError, RecursionError):
        return {}
    return {"text/plain": value} if type(value) is str else {}


def warm_up() -> None:
    """Loads what a first table and a first chart need, and leaves no name behind."""
    import matplotlib.pyplot
    import numpy.random
    import pandas

    table = pandas.DataFrame({"a": numpy.random.rand(2)})
    table.to_html()
    table.plot(title="a")
    matplotlib.pyplot.show()
