"""GET /health and /metrics. They hold no user's text, and probes and scrapers read them without the key."""

from fastapi import APIRouter, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

router = APIRouter()


@router.get("/health")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(http: Request) -> Response:
    return Response(generate_latest(http.app.state.service.registry), media_type=CONTENT_TYPE_LATEST)
