"""Errors in the form that OpenAI's and Anthropic's clients read."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import Response

from elm.errors import ElmError, NumericalError

JSON = "application/json"
SERVER_ERROR = "The server failed while answering. Its log has the cause."
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ApiError(ElmError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, JSON)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and the body, in OpenAI's form."""
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif isinstance(error, NumericalError):
        error = ApiError(500, str(error), code="not_finite")
    elif not isinstance(error, ElmError):
        error = ApiError(500, SERVER_ERROR)
    status = getattr(error, "status", 400)
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    details = {name: getattr(error, name, None) for name in ("param", "code")}
    return status, {"error": {"message": str(error), "type": kind, **details}}


def describe_for_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}


async def error_response(http: HTTPConnection, error: Exception) -> Response:
    status, body = (describe_for_anthropic if http.scope["path"].startswith("/v1/messages") else describe)(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return json_response(body, status, headers or getattr(error, "headers", None))
