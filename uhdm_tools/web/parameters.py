"""Validated access to the parameters of the current request. An invalid one aborts with status 400."""

from typing import Any

from flask import abort, request

JsonObject = dict[str, Any]


def get_body_field[Value](name: str, value_type: type[Value]) -> Value:
    """Return the member `name` of the request's JSON object."""
    body = request.get_json()
    value = body.get(name) if isinstance(body, dict) else None
    if not isinstance(value, value_type):
        abort(400, f"The request body needs {name}, of type {value_type.__name__}.")
    return value


def get_query_integer(name: str, minimum: int, maximum: int) -> int:
    """Return the query parameter `name`, an integer from `minimum` to `maximum` inclusive."""
    value = request.args.get(name, type=int)
    if value is None or not minimum <= value <= maximum:
        abort(400, f"The query needs {name}, an integer from {minimum} to {maximum}.")
    return value
