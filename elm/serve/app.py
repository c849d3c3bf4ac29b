"""The FastAPI app, with the routes of the engine's task."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException

from elm.config import InferenceConfig
from elm.errors import ElmError
from elm.infer.engine import Engine
from elm.infer.transcriber import Transcriber
from elm.serve.errors import ApiError, error_response
from elm.serve.limits import UploadLimit, require_key
from elm.serve.routes import (
    chat,
    completions,
    messages,
    models,
    predictions,
    responses,
    status,
    tokens,
    transcriptions,
)
from elm.serve.routes.predictions import PredictionService
from elm.serve.routes.transcriptions import TranscriptionService
from elm.serve.service import Service
from elm.tasks import tasks
from elm.tasks.predictor import Predictor

_ROUTERS = {
    "/v1/completions": completions.router,
    "/v1/chat/completions": chat.router,
    "/v1/responses": responses.router,
    "/v1/messages": messages.router,
    "/tokenize": tokens.router,
    "/v1/audio/transcriptions": transcriptions.router,
    "/v1/embeddings": predictions.embeddings,
    "/v1/rerank": predictions.reranking,
    "/classify": predictions.classification,
}


def create_app(engine: Engine | Predictor, config: InferenceConfig, model_name: str) -> FastAPI:
    task = (engine.model if isinstance(engine, Predictor) else engine.runner.model).description.task
    app = FastAPI(lifespan=None if isinstance(engine, Predictor) else _with_worker, openapi_url=None)
    # A predictor for a task that generates is a reranker.
    paths = ("/v1/rerank",) if isinstance(engine, Predictor) and task.generates else task.routes
    if isinstance(engine, Engine):
        config = config.replace(max_num_seqs=config.max_num_seqs or engine.scheduler.capacity.seqs)
    if isinstance(engine, Predictor):
        app.state.service = PredictionService(engine, config)
    elif isinstance(engine, Transcriber):
        app.state.service = TranscriptionService(engine, config)
    else:
        app.state.service = Service(engine, config)
        # Building these holds the GIL for up to seconds. If the second fails, only requests that need it do.
        engine.preprocessor.syntax.markers(calls=True)
        with suppress(ElmError):
            _ = engine.preprocessor.grammars.vocabulary
    reader = engine.reader if isinstance(engine, Predictor) else engine.preprocessor
    app.state.max_length, app.state.reads_images = reader.max_length, reader.chat.images is not None
    app.state.config, app.state.model_name, app.state.started = config, model_name, int(time.time())

    async def other_task() -> None:
        raise ApiError(400, f"This route is not for the task of {model_name}. Use {' or '.join(paths)}.")

    app.add_middleware(UploadLimit, app.state.service.admission, config.seqs)
    app.include_router(status.router)
    for router in (*(_ROUTERS.get(path) or predictions.results_router(path) for path in paths), models.router):
        app.include_router(router, dependencies=[Depends(require_key)])
    for path in {path for other in tasks().values() for path in other.routes} - {*paths}:
        app.add_api_route(path, other_task, methods=["POST"], dependencies=[Depends(require_key)])
    for kind in (ElmError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    return app


@asynccontextmanager
async def _with_worker(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.worker.start()
    yield
    app.state.service.worker.stop()
