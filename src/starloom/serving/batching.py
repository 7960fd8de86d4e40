"""Scoring together the requests that arrive together."""

import asyncio
from collections.abc import Callable, Sequence

from starloom.serving.predictor import Answer, Predictor
from starloom.training.dead_letters import sifted

_BATCH_BYTES = 2**19

_Waiting = tuple[bytes, "asyncio.Future[Answer]"]


class Batching:
    """No request waits for company: a batch is what came in while the last one was scored.

    Scoring runs in the event loop itself, because a thread would only take turns with it for the GIL.
    """

    def __init__(self, predictor: Predictor, note_batch: Callable[[int], None]) -> None:
        self._predictor, self._note_batch = predictor, note_batch
        self._waiting: list[_Waiting] = []
        self._bytes = 0

    async def score(self, request: bytes) -> Answer:
        loop = asyncio.get_running_loop()
        if self._bytes + len(request) > _BATCH_BYTES:
            self._flush()
        if not self._waiting:
            loop.call_soon(self._flush)
        answer: asyncio.Future[Answer] = loop.create_future()
        self._waiting.append((request, answer))
        self._bytes += len(request)
        return await answer

    def _flush(self) -> None:
        waiting = [each for each in self._waiting if not each[1].cancelled()]
        self._waiting, self._bytes = [], 0
        try:
            for _ in sifted(waiting, self._answer, lambda each, error: each[1].set_exception(error)):
                pass
        except Exception as error:
            for _, answer in waiting:
                if not answer.done():
                    answer.set_exception(error)

    def _answer(self, waiting: Sequence[_Waiting]) -> None:
        answers = self._predictor.score([request for request, _ in waiting])
        self._note_batch(len(waiting))
        for (_, future), answer in zip(waiting, answers, strict=True):
            future.set_result(answer)
