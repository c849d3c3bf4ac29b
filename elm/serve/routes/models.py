"""GET /v1/models"""

from typing import Any

from fastapi import APIRouter, Request

from elm.serve.limits import chosen_adapter, require_model

router = APIRouter()


@router.get("/v1/models")
async def list_models(http: Request) -> dict[str, Any]:
    names = http.app.state.model_name, *http.app.state.config.adapters
    return {"object": "list", "data": [await retrieve_model(http, name) for name in names]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(http: Request, name: str) -> dict[str, Any]:
    state = http.app.state
    require_model(name, state.model_name, state.config.adapters)
    return {
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "elm",
        "max_model_len": state.max_length,
        "parent": state.model_name if chosen_adapter(http, name) else None,
    }
