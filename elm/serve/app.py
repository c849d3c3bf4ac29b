"""The routes, put together."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException

from elm.config import InferenceConfig
from elm.errors import ElmError
from elm.infer.engine import Engine
from elm.infer.predictor import Predictor
from elm.infer.transcriber import Transcriber
from elm.serve.errors import ApiError, error_response
from elm.serve.limits import UploadLimit, require_key
from elm.serve.prediction_service import PredictionService
from elm.serve.routes import (
    chat,
    completions,
    messages,
    models,
    predictions,
    rerank,
    responses,
    status,
    tokens,
    transcriptions,
)
from elm.serve.routes.transcriptions import TranscriptionService
from elm.serve.service import Service

_GENERATION = {
    "/v1/completions": completions.router,
    "/v1/chat/completions": chat.router,
    "/v1/responses": responses.router,
    "/v1/messages": messages.router,
    "/tokenize": tokens.router,
}
_SPEECH = {"/v1/audio/transcriptions": transcriptions.router}
_PREDICTION = {
    "sequence-classification": {"/classify": predictions.classify, "/v1/rerank": rerank.router},
    "embedding": {"/v1/embeddings": predictions.embeddings, "/v1/rerank": rerank.router},
    **{task: {"/v1/rerank": rerank.router} for task in ("causal-lm", "image-text-to-text")},
    "image-classification": {"/classify": predictions.classify},
    "token-classification": {"/token-classification": predictions.tag},
    "question-answering": {"/question-answering": predictions.answer},
}


def create_app(engine: Engine | Predictor, config: InferenceConfig, model_name: str) -> FastAPI:
    if isinstance(engine, Predictor):
        app, routers = FastAPI(openapi_url=None), _PREDICTION[engine.model.task]
        app.state.service = PredictionService(engine, config)
    elif isinstance(engine, Transcriber):
        app, routers = FastAPI(lifespan=_with_worker, openapi_url=None), _SPEECH
        app.state.service = TranscriptionService(engine, config)
    else:
        app, routers = FastAPI(lifespan=_with_worker, openapi_url=None), _GENERATION
        app.state.service = Service(engine, config)
        # Building these holds the GIL for up to seconds. If the second fails, only requests that need it do.
        engine.preprocessor.syntax.markers(calls=True)
        with suppress(ElmError):
            _ = engine.preprocessor.grammars.vocabulary
    reader = engine.reader if isinstance(engine, Predictor) else engine.preprocessor
    app.state.max_length, app.state.reads_images = reader.max_length, reader.chat.images is not None
    app.state.config, app.state.model_name, app.state.started = config, model_name, int(time.time())

    async def other_task() -> None:
        raise ApiError(400, f"This route is not for the task of {model_name}. Use {' or '.join(routers)}.")

    app.add_middleware(UploadLimit, app.state.service.admission, config.max_num_seqs)
    app.include_router(status.router)
    for router in (*routers.values(), models.router):
        app.include_router(router, dependencies=[Depends(require_key)])
    for path in {path for paths in (_GENERATION, _SPEECH, *_PREDICTION.values()) for path in paths} - routers.keys():
        app.add_api_route(path, other_task, methods=["POST"], dependencies=[Depends(require_key)])
    for kind in (ElmError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    return app


@asynccontextmanager
async def _with_worker(app: FastAPI) -> AsyncIterator[None]:
    app.state.service.worker.start()
    yield
    app.state.service.worker.stop()
