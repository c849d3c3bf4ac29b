"""What waiting and abandoned requests cost."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

import elm
from elm.config import InferenceConfig
from elm.serve import limits as uploads
from elm.serve.errors import ApiError
from elm.serve.limits import Admission
from elm.serve.routes.predictions import PredictionService
from elm.tasks import predictor
from tests.encoders import write_bert

LARGE = uploads.LARGE_BODY_BYTES + 1


def test_only_as_many_large_bodies_are_read_as_can_run():
    async def scenario():
        read, answered = [], asyncio.Event()

        async def app(scope, receive, send):
            while (await receive())["more_body"]:
                pass
            read.append(scope["name"])
            await answered.wait()

        def post(name, size, declared=True):
            parts = [(b"x" * size, True), (b"", False)]

            async def receive():
                return dict(zip(("body", "more_body"), parts.pop(0), strict=True))

            headers = [(b"content-length", b"%d" % size)] if declared else []
            return asyncio.create_task(limit({"type": "http", "headers": headers, "name": name}, receive, None))

        limit = uploads.UploadLimit(app, Admission(InferenceConfig(max_num_seqs=1, max_queued_requests=3)), 1)
        posts = [post(number, LARGE, declared=number % 2) for number in range(7)] + [post("small", 10)]
        with pytest.raises(ApiError, match="queue is full"):
            await post("late", LARGE)
        assert read == [0, 1, 2, "small"]
        answered.set()
        await asyncio.gather(*posts)
        assert read[4:] == [3, 4, 5, 6]

    asyncio.run(scenario())


def test_a_body_that_stalls_gives_up_its_permit(monkeypatch):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0.01)
    limit = uploads.UploadLimit(lambda scope, receive, send: receive(), Admission(InferenceConfig()), 1)
    scope = {"type": "http", "headers": [(b"content-length", b"%d" % LARGE)]}

    async def scenario():
        stalled = (limit(scope, asyncio.Event().wait, None) for _ in range(5))
        return await asyncio.gather(*stalled, return_exceptions=True)

    assert [error.status for error in asyncio.run(scenario())] == 5 * [408]


def test_a_long_list_leaves_room_for_others_and_ends_when_its_client_leaves(tmp_path, one_device, monkeypatch):
    config = elm.load_config(str(write_bert(tmp_path)), "inference={max_num_seqs: 2, max_queued_requests: 8}")
    service = PredictionService(elm.build_engine(config), config.inference)
    state = SimpleNamespace(passes=0, begun=threading.Event(), go_on=threading.Event())

    def counted(*arguments, real=predictor._apply):
        state.passes += 1
        state.begun.set()
        state.go_on.wait()
        return real(*arguments)

    monkeypatch.setattr(predictor, "_apply", counted)

    async def scenario():
        leaving, staying = asyncio.Queue(), asyncio.Queue()
        long = asyncio.create_task(service.predict(leaving.get, ["word " * 12] * 1100))
        await asyncio.to_thread(state.begun.wait)
        short = asyncio.create_task(service.predict(staying.get, "word"))
        await leaving.put({"type": "http.disconnect"})
        try:
            with pytest.raises(ApiError, match="has left"):
                await long
        finally:
            state.go_on.set()
        return await short

    vectors, _ = asyncio.run(scenario())
    assert (len(vectors), state.passes) == (1, 2)
