"""Reading and writing Kafka topics. Partitions are assigned by hand: a group only records offsets."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)

from starloom.errors import DataError, NotFoundError, SpecError, StarloomError, UnavailableError
from starloom.spec.access import KafkaAccess
from starloom.spec.stream import Offsets, Subscription
from starloom.storage.store import retrying
from starloom.storage.stores import JOB_PATIENCE

T = TypeVar("T")

_REQUEST_SECONDS = 5.0
_READING = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",
    "check.crcs": True,
    "fetch.wait.max.ms": 100,
    # Fetching pauses while the queue is full, by default for a whole second.
    "fetch.queue.backoff.ms": 10,
}
_REFUSALS = {
    KafkaError._AUTHENTICATION,
    KafkaError.SASL_AUTHENTICATION_FAILED,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.MSG_SIZE_TOO_LARGE,
}


class Kafka:
    """One party's way into a cluster. Any thread may use it."""

    def __init__(self, access: KafkaAccess, group: str, patience: float = JOB_PATIENCE) -> None:
        self._settings: dict[str, Any] = access.reveal() | {"log_level": 3}
        if "bootstrap.servers" not in self._settings:
            raise SpecError(
                "No Kafka cluster is named. Give `kafka_conn_id`, or set KAFKA_BOOTSTRAP_SERVERS."
            )
        self._access, self.group, self.patience = access, group, patience
        self._trouble: KafkaError | None = None

    def impatient(self) -> "Kafka":
        """Another way in, which says soon that the cluster is away."""
        return Kafka(self._access, self.group, 3 * _REQUEST_SECONDS)

    def close(self) -> None:
        self._asker.close()

    def partitions(self, topic: str) -> list[int]:
        def ask() -> list[int]:
            found = self._asker.list_topics(topic, _REQUEST_SECONDS).topics[topic]
            if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise NotFoundError(f'Kafka has no topic "{topic}".')
            if found.error:
                raise KafkaException(found.error)
            return sorted(found.partitions)

        return self._ask(topic, ask)

    def earliest(self, topic: str) -> Offsets:
        return self._bounds(topic, OFFSET_BEGINNING)

    def latest(self, topic: str) -> Offsets:
        return self._bounds(topic, OFFSET_END)

    def beginning(self, subscription: Subscription) -> Offsets:
        """Where a reader without offsets starts."""
        return (self.earliest if subscription.start == "earliest" else self.latest)(subscription.topic)

    def committed(self, topic: str) -> Offsets:
        wanted = _places(topic, dict.fromkeys(self.partitions(topic), 0))
        found = self._ask(topic, lambda: _offsets(self._asker.committed(wanted, _REQUEST_SECONDS)))
        return {partition: offset for partition, offset in found.items() if offset >= 0}

    def commit(self, topic: str, offsets: Offsets) -> None:
        if offsets:
            self._ask(
                topic,
                lambda: _offsets(self._asker.commit(offsets=_places(topic, offsets), asynchronous=False)),
            )

    def consumer(self, **more: object) -> Consumer:
        return self._open(Consumer, _READING | {"group.id": self.group} | more)

    def producer(self) -> Producer:
        return self._open(
            Producer, {"enable.idempotence": True, "message.timeout.ms": int(1000 * self.patience)}
        )

    def explain(self, topic: str, error: KafkaError) -> StarloomError:
        """A request that timed out says less than what the client last heard."""
        if error.code() in (KafkaError._TRANSPORT, KafkaError._TIMED_OUT, KafkaError._MSG_TIMED_OUT):
            error = self._trouble or error
        if error.code() in _REFUSALS:
            return StarloomError(f'Kafka refuses the use of "{topic}": {error.str()}')
        return UnavailableError(f'Kafka does not answer about "{topic}": {error.str()}')

    @cached_property
    def _asker(self) -> Consumer:
        return self.consumer()

    def _open(self, kind: Callable[[dict[str, Any]], T], more: Mapping[str, Any]) -> T:
        try:
            return kind({**self._settings, **more, "error_cb": self._note})
        except KafkaException as error:
            raise SpecError(f"Kafka's settings are wrong: {error.args[0].str()}") from None

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._trouble = error

    def _bounds(self, topic: str, which: int) -> Offsets:
        wanted = dict.fromkeys(self.partitions(topic), which)
        return self._ask(
            topic, lambda: _offsets(self._asker.offsets_for_times(_places(topic, wanted), _REQUEST_SECONDS))
        )

    def _ask(self, topic: str, request: Callable[[], T]) -> T:
        def explained() -> T:
            try:
                return request()
            except KafkaException as error:
                self._asker.poll(0)  # delivers what `_note` is told
                raise self.explain(topic, error.args[0]) from None

        return retrying(self.patience)(explained)


def _places(topic: str, offsets: Offsets) -> list[TopicPartition]:
    return [TopicPartition(topic, partition, offset) for partition, offset in offsets.items()]


def _offsets(places: Iterable[Any]) -> Offsets:
    found = {}
    for place in places:
        if place.error:
            raise KafkaException(place.error)
        found[place.partition] = place.offset
    return found


class TopicReader:
    """Some partitions of a topic, each read in order from an offset, and never past a hole in silence."""

    def __init__(self, kafka: Kafka, subscription: Subscription, say: Callable[[str], None]) -> None:
        self._kafka, self._subscription, self._say = kafka, subscription, say
        self._consumer = kafka.consumer(**{"enable.partition.eof": True})
        #: Where each goes on, after all that `read` has given.
        self.offsets: Offsets = {}
        #: How many records were passed over under `if_gone: skip`.
        self.gone = 0

    def add(self, offsets: Offsets) -> None:
        if offsets:
            self.offsets |= offsets
            self._consumer.incremental_assign(_places(self._subscription.topic, offsets))

    def drop(self, partition: int) -> None:
        self._consumer.incremental_unassign(
            _places(self._subscription.topic, {partition: self.offsets.pop(partition)})
        )

    def commit(self, offsets: Offsets) -> None:
        self._kafka.commit(self._subscription.topic, offsets)

    def read(self, most: int, seconds: float) -> list[Message]:
        found = self._consumer.consume(most, seconds)
        notices = [message for message in found if message.error()]
        messages = [message for message in found if not message.error()] if notices else found
        for partition, message in {message.partition(): message for message in messages}.items():
            self.offsets[partition] = message.offset() + 1
        for notice in notices:
            self._heed(notice.error(), notice.partition(), notice.offset())
        return messages

    def _heed(self, error: KafkaError, partition: int, offset: int) -> None:
        if error.code() == KafkaError._PARTITION_EOF:
            # Past the last message there may be the markers of transactions.
            self.offsets[partition] = max(offset, self.offsets[partition])
        elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            self._recover(partition)
        else:
            raise self._kafka.explain(self._subscription.topic, error)

    def _recover(self, partition: int) -> None:
        topic, wanted = self._subscription.topic, self.offsets[partition]
        first, end = self._kafka.earliest(topic)[partition], self._kafka.latest(topic)[partition]
        where = f'Partition {partition} of "{topic}"'
        if wanted > end:
            raise DataError(
                f"{where} ends at offset {end:,}, and was read up to {wanted:,}. The topic was truncated or "
                "made anew, or this is another cluster. Use a topic of another name."
            )
        if wanted < first:
            loss = (
                f"{where} now starts at offset {first:,}, and {wanted:,} is next: "
                f"{first - wanted:,} records are gone."
            )
            if self._subscription.if_gone == "fail":
                raise DataError(f"{loss} To go on without them, set `if_gone: skip`.")
            self._say(f"{loss} Going on without them.")
            self.gone += first - wanted
        self.drop(partition)
        self.add({partition: max(first, wanted)})


class TopicShare(TopicReader):
    """Every `workers`th partition, those that are added later too."""

    _REFRESH_SECONDS = 5.0

    def __init__(
        self,
        kafka: Kafka,
        subscription: Subscription,
        say: Callable[[str], None],
        offsets: Offsets,
        rank: int,
        workers: int,
    ) -> None:
        super().__init__(kafka, subscription, say)
        self._known, self._rank, self._workers = offsets, rank, workers
        self._refresh()

    def read(self, most: int, seconds: float) -> list[Message]:
        if time.monotonic() - self._refreshed > self._REFRESH_SECONDS:
            self._refresh()
        return super().read(most, seconds)

    def _refresh(self) -> None:
        partitions = self._kafka.partitions(self._subscription.topic)
        mine = set(partitions[self._rank :: self._workers])
        # One without an offset is new, so nothing of it may be passed over.
        self.add({partition: self._known.get(partition, 0) for partition in mine - self.offsets.keys()})
        #: What part of the topic's partitions this is.
        self.fraction = len(mine) / len(partitions)
        self._refreshed = time.monotonic()


class TopicWriter:
    def __init__(self, kafka: Kafka, topic: str) -> None:
        kafka.partitions(topic)
        self._kafka, self._topic, self._producer = kafka, topic, kafka.producer()
        self._failure: KafkaError | None = None

    def write(self, key: bytes | None, value: bytes | None, headers: Mapping[str, str] | None = None) -> None:
        while True:
            try:
                self._producer.produce(
                    self._topic, value, key, headers=dict(headers or {}), on_delivery=self._note
                )
                return
            except BufferError:
                self._producer.poll(0.1)
            except KafkaException as error:
                raise self._kafka.explain(self._topic, error.args[0]) from None

    def flush(self) -> None:
        """Returns when the cluster has all that was written."""
        self._producer.flush()
        if self._failure:
            raise self._kafka.explain(self._topic, self._failure)

    def _note(self, error: KafkaError | None, _message: Message) -> None:
        self._failure = self._failure or error
