"""Answering the requests of one topic in another. Offsets are committed after the scores are stored."""

import signal
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from confluent_kafka import Message
from pydantic_core import to_json

from starloom.errors import StoppedError
from starloom.serving.predictor import Answer, Predictor
from starloom.spec.stream import Offsets
from starloom.storage.kafka import TopicShare, TopicWriter
from starloom.training.curves import Curves
from starloom.training.dead_letters import DeadLetters, source_of
from starloom.training.lag import lag_of
from starloom.training.reporter import Reporter

_BATCH_MESSAGES, _LINGER_SECONDS, _COMMIT_SECONDS = 32, 0.01, 1.0


def answer_topic(
    predictor: Predictor, share: TopicShare, scores: TopicWriter, letters: DeadLetters, reporter: Reporter
) -> NoReturn:
    def score(messages: Sequence[Message]) -> list[tuple[Message, Answer]]:
        return list(
            zip(messages, predictor.score([message.value() or b"" for message in messages]), strict=True)
        )

    asked_to_stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.set())
    reporter.begin("scoring")
    committed: Offsets = {}
    done, commit_at, curves = 0, 0.0, Curves(reporter.journal, lambda: lag_of(reporter), "scoring")
    while True:
        is_last = asked_to_stop.is_set()
        for answered in letters.sift(share.read(_BATCH_MESSAGES, _LINGER_SECONDS), score):
            for message, answer in answered:
                key = message.key()
                about = {"key": key and key.decode(errors="backslashreplace"), "source": source_of(message)}
                scores.write(key, to_json(about | answer))
            done += len(answered)
            curves.step(done, len(answered))
        if (is_last or time.monotonic() > commit_at) and share.offsets != committed:
            scores.flush()
            share.commit(committed := dict(share.offsets))
            commit_at = time.monotonic() + _COMMIT_SECONDS
        if is_last:
            raise StoppedError("Stopped on request.")
        dropped = {"max_bad": letters.count, "if_gone": share.gone}
        reporter.notes |= {
            "model": predictor.release.model,
            "dropped": {k: n for k, n in dropped.items() if n},
        }
        reporter.advance(done)
