"""The routes, put together."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException

from elm.config import InferenceConfig
from elm.errors import ElmError
from elm.infer.engine import Engine
from elm.serve.errors import error_response
from elm.serve.guards import require_key
from elm.serve.routes import chat, completions, models, status
from elm.serve.service import Service


def create_app(engine: Engine, config: InferenceConfig, model_name: str) -> FastAPI:
    service = Service(engine, config)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.worker.start()
        yield
        service.worker.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.service, app.state.config = service, config
    app.state.model_name, app.state.started = model_name, int(time.time())
    app.include_router(status.router)
    for routes in (chat, completions, models):
        app.include_router(routes.router, dependencies=[Depends(require_key)])
    for kind in (ElmError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    return app
