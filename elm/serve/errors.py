"""Faults in the form that OpenAI's clients read."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from elm.errors import ElmError

JSON = "application/json"
SERVER_FAULT = "The server failed while answering. Its log has the cause."


class ApiError(ElmError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, JSON)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif not isinstance(error, ElmError):
        error = ApiError(500, SERVER_FAULT)
    status = getattr(error, "status", 400)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    details = {name: getattr(error, name, None) for name in ("param", "code")}
    return status, {"error": {"message": str(error), "type": kind, **details}}


async def error_response(_: Any, error: Exception) -> Response:
    status, body = describe(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return json_response(body, status, headers or getattr(error, "headers", None))
