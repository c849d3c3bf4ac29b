"""What a request must pass before any work is done for it."""

import codecs
import hmac
import posixpath
from collections.abc import AsyncGenerator, Collection
from functools import partial
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from elm.infer.params import request_error
from elm.serve.errors import ApiError
from elm.serve.offload import in_bulk

MAX_BODY_BYTES = 8 * 2**20
MAX_IMAGES_BODY_BYTES = 64 * 2**20
_SMALL_BODY_BYTES = 2**18
Body = TypeVar("Body", bound=BaseModel)


async def require_key(http: Request) -> None:
    if (key := http.app.state.config.api_key) is None:
        return
    scheme, _, token = http.headers.get("authorization", "").partition(" ")
    # Anthropic's clients send the second.
    given = token if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")
    secret = key.get_secret_value().strip().encode()
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), secret) for each in given):
        raise ApiError(401, "Incorrect API key. Send it as `Authorization: Bearer KEY`.", code="invalid_api_key")


async def read_body(http: Request, kind: type[Body]) -> Body:
    """The JSON body, whatever its content type says. A field that is null counts as absent."""
    content = await _read_bytes(http, MAX_IMAGES_BODY_BYTES if http.app.state.reads_images else MAX_BODY_BYTES)
    parse = partial(_parse, content, kind, http.app.state.model_name, http.app.state.config.adapters)
    return await in_bulk(parse, large=len(content) > _SMALL_BODY_BYTES)


async def read_form(http: Request, limit: int) -> list[tuple[str, str | bytes]]:
    """The fields of a multipart body of at most `limit` bytes. A file is its bytes."""
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "The body must be multipart/form-data.")
    try:
        form = await MultiPartParser(http.headers, _stream(http, limit), max_files=1, max_fields=64).parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"The body is not a valid form: {error}") from error
    try:
        return [(name, value if isinstance(value, str) else await value.read()) for name, value in form.multi_items()]
    finally:
        await form.close()


def _parse(content: bytes, kind: type[Body], served: str, adapters: Collection[str]) -> Body:
    try:
        fields = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        body = kind.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        raise request_error(error) from error
    require_model(fields.get("model") or served, served, adapters)
    return body


def require_model(name: str, served: str, adapters: Collection[str] = ()) -> None:
    # A folder is served under its whole path, and clients name it as it was typed: `runs/sft/model`.
    is_base = name == served or (served.startswith("/") and served.endswith(f"/{posixpath.normpath(name)}"))
    if not is_base and name not in adapters:
        known = ", ".join(map(repr, (served, *adapters)))
        raise ApiError(
            404, f"The model {name!r:.200} does not exist. This server has {known}.", "model", "model_not_found"
        )


def chosen_adapter(http: Request, model: str | None) -> str | None:
    """The adapter that a body's `model` names, or None for the base."""
    return model if model in http.app.state.config.adapters else None


def answering_model(http: Request, model: str | None) -> str:
    """The `model` of the reply."""
    return chosen_adapter(http, model) or http.app.state.model_name


async def _read_bytes(http: Request, limit: int) -> bytes:
    return b"".join([part async for part in _stream(http, limit)])


async def _stream(http: Request, limit: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, f"The body is larger than {limit // 2**20} MiB.")
    if int(http.headers.get("content-length", 0)) > limit:
        raise too_large
    size = 0
    try:
        async for part in http.stream():
            size += len(part)
            if size > limit:
                raise too_large
            yield part
    except ClientDisconnect as error:
        raise ApiError(400, "The client left before the body ended.") from error
