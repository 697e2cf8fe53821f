"""Flattens an OpenAPI document into lines that two versions can be compared by."""

import re

from support import Json


def describe(document: Json) -> dict[str, bool]:
    """Maps each route, parameter, field and enum value to whether a request must have it.

    A part's name begins with its parent's, as in `POST /sandboxes > request > network > allowOut`.
    """
    parts: dict[str, bool] = {}

    def add_schema(name: str, schema: Json, in_request: bool, enclosing: tuple[str, ...] = ()) -> None:
        parts.setdefault(name, False)
        # `true` is the schema of any value.
        if not isinstance(schema, dict):
            return
        reference = schema.get("$ref")
        if reference and reference not in enclosing:
            referred = document["components"]["schemas"][reference.rpartition("/")[2]]
            add_schema(name, referred, in_request, (*enclosing, reference))
        for keyword in ["allOf", "anyOf", "oneOf"]:
            for alternative in schema.get(keyword, []):
                add_schema(name, alternative, in_request, enclosing)
        for keyword in ["items", "additionalProperties"]:
            if isinstance(schema.get(keyword), dict) and schema[keyword]:
                add_schema(f"{name} > *", schema[keyword], in_request, enclosing)
        for field, field_schema in schema.get("properties", {}).items():
            parts[f"{name} > {field}"] = in_request and field in schema.get("required", [])
            add_schema(f"{name} > {field}", field_schema, in_request, enclosing)
        for value in schema.get("enum", []):
            if value is not None:
                parts[f"{name} > ={value}"] = False

    def add_content(name: str, message: Json, in_request: bool) -> None:
        for content in message.get("content", {}).values():
            add_schema(name, content.get("schema"), in_request)

    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            # No caller sees the name of a path's parameter.
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '{}', path)}"
            parts[route] = False
            for parameter in operation.get("parameters", []):
                if parameter["in"] != "path":
                    parts[f"{route} > {parameter['in']} {parameter['name']}"] = parameter.get("required", False)
            add_content(f"{route} > request", operation.get("requestBody", {}), in_request=True)
            for status, response in operation["responses"].items():
                parts[f"{route} > {status}"] = False
                add_content(f"{route} > {status}", response, in_request=False)
    return parts


def newly_required(old: dict[str, bool], new: dict[str, bool]) -> list[str]:
    """The parts that a request could leave out, and now cannot."""
    return [name for name, is_required in new.items() if is_required and not old.get(name) and parent_of(name) in old]


def parent_of(name: str) -> str:
    return name.rpartition(" > ")[0]
