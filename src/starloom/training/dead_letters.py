"""Setting aside the messages that cannot be used, each with its reason."""

import base64
import io
import json
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from confluent_kafka import Message

from starloom.errors import DataError, TooLargeError
from starloom.spec import locations
from starloom.spec.stream import BAD_MESSAGE_WINDOW, TOPIC_PREFIX, Subscription
from starloom.storage.formats.records import BadRecordError
from starloom.storage.kafka import Kafka, TopicWriter
from starloom.storage.stores import Stores
from starloom.training.source import BadValueError

T = TypeVar("T")
R = TypeVar("R")

#: A letter must fit in the 1 MB that Kafka takes by default, or the stream could never pass it.
_KEY_BYTES, _VALUE_BYTES = 50_000, 900_000


def sifted(
    items: Sequence[T], use: Callable[[Sequence[T]], R], refuse: Callable[[T, Exception], None]
) -> Iterator[R]:
    """`use` of all items at once or, if some are bad, of runs of the others, in order."""
    try:
        results = [use(items)] if items else []
    except (BadRecordError, BadValueError, TooLargeError) as error:
        if len(items) == 1:
            refuse(items[0], error)
            return
    else:
        yield from results
        return
    for half in (items[: len(items) // 2], items[len(items) // 2 :]):
        yield from sifted(half, use, refuse)


class DeadLetters:
    """A letter is stored before its offset is passed, so after a crash it may be stored twice."""

    def __init__(self, subscription: Subscription, kafka: Kafka, stores: Stores, place: str) -> None:
        """`place` is a topic's URL, or a folder in one of `stores`."""
        self._subscription, self._stores, self._place = subscription, stores, place
        is_topic = place.startswith(TOPIC_PREFIX)
        self._writer = TopicWriter(kafka, place.removeprefix(TOPIC_PREFIX)) if is_topic else None
        self.count = self._seen = 0
        #: For each recent bad message, how many were seen before it.
        self._recent: deque[int] = deque()

    def sift(self, messages: Sequence[Message], use: Callable[[Sequence[Message]], R]) -> list[R]:
        """What `use` makes of the good ones. Raises when too many are bad."""
        bad: list[tuple[Message, str]] = []
        numbers: dict[int, int] = {}

        def refuse(message: Message, error: Exception) -> None:
            if not numbers:
                numbers.update((id(each), number) for number, each in enumerate(messages, self._seen))
            bad.append((message, reason := str(error)))
            self._count(numbers[id(message)], message, reason)

        try:
            return list(sifted(messages, use, refuse))
        finally:
            self._seen += len(messages)
            if bad:
                self._store(bad)

    def _count(self, number: int, message: Message, reason: str) -> None:
        self.count += 1
        self._recent.append(number)
        while self._recent[0] <= number - BAD_MESSAGE_WINDOW:
            self._recent.popleft()
        if len(self._recent) > (most := self._subscription.max_bad):
            raise DataError(
                f'Topic "{message.topic()}", partition {message.partition()}, offset {message.offset()}: '
                f"{reason} That is more than max_bad, {most:,} in {BAD_MESSAGE_WINDOW:,} messages. "
                f"They are in {self._place}."
            )

    def _store(self, bad: list[tuple[Message, str]]) -> None:
        letters = [(m, source_of(m) | {"reason": reason[:1000]}) for m, reason in bad]
        if self._writer:
            for message, about in letters:
                headers = {f"starloom.{name}": str(value) for name, value in about.items()}
                key, value = message.key(), message.value()
                headers["starloom.size"] = str(len(value or b""))
                self._writer.write(key and key[:_KEY_BYTES], value and value[:_VALUE_BYTES], headers)
            self._writer.flush()
            return
        lines = (
            json.dumps(about | {"key": _base64(m.key()), "value": _base64(m.value())}) + "\n"
            for m, about in letters
        )
        # Named by its content too, so that a later attempt never replaces it with one that holds less.
        name = "{topic}-{partition}-{offset}".format_map(letters[0][1])
        content = "".join(lines).encode()
        url = locations.join(self._place, f"{name}-{zlib.crc32(content):08x}.jsonl")
        self._stores.at(url).write(url, io.BytesIO(content))


def source_of(message: Message) -> dict[str, object]:
    return {"topic": message.topic(), "partition": message.partition(), "offset": message.offset()}


def _base64(content: bytes | None) -> str | None:
    return None if content is None else base64.b64encode(content).decode()
