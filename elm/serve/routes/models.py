"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter, Request

from elm.serve.guards import require_model

router = APIRouter()


@router.get("/v1/models")
async def list_models(http: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await retrieve_model(http, http.app.state.model_name)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(http: Request, name: str) -> dict[str, Any]:
    state = http.app.state
    require_model(name, state.model_name)
    length = state.max_length
    return {"id": name, "object": "model", "created": state.started, "owned_by": "elm", "max_model_len": length}
