"""The jobs that read Kafka: training, predicting, and copying a range of offsets."""

import io
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import NoReturn

import pyarrow as pa
from confluent_kafka import Message
from pydantic import TypeAdapter

from starloom.errors import DamagedError, DataError, NotFoundError
from starloom.feed.intake import Intake
from starloom.feed.live import LiveMetrics
from starloom.feed.selection import Selection
from starloom.feed.staging import convert
from starloom.spec import locations
from starloom.spec.manifest import Position
from starloom.spec.stream import OffsetRange, Offsets, Subscription
from starloom.spec.work import PredictStream, Result, Stage, TrainStream
from starloom.storage.formats import messages as formats
from starloom.storage.kafka import Kafka, TopicReader, TopicShare, TopicWriter
from starloom.training.dead_letters import DeadLetters
from starloom.training.lag import LagWatch
from starloom.worker.site import Site, long_import

_OFFSETS = TypeAdapter(Offsets)


def train(site: Site, work: TrainStream) -> NoReturn:
    assignment, spec, stream, team, reporter = (
        site.assignment,
        site.spec,
        work.stream,
        site.team,
        site.reporter,
    )
    kafka, letters = _connect(site, stream)
    offsets = assignment.offsets or _first_offsets(site, kafka, stream)
    with long_import():
        from starloom.feed.streaming import Sampler, StreamLoop
        from starloom.feed.trainee import Trainee
    reporter.say(f'Training {spec.name} on the topic "{stream.topic}" with {team.describe()}.')
    reporter.begin("loading")
    trainee, checkpointer = Trainee(spec, team, reporter), site.checkpointer(stream.delta_every)
    resumed = checkpointer.restore(assignment.resume, trainee.load)
    if assignment.resume and not resumed:
        raise DamagedError(
            "The stream's checkpoints are damaged. Set training.parent to a version that is whole."
        )
    base = resumed or site.parent()
    position = Position(step=base.manifest.position.step if base else 0, offsets=offsets)
    if resumed:
        position = resumed.manifest.position
        reporter.say(f"Resuming after step {position.step} from {resumed.ref.url}")
    share = TopicShare(kafka, stream, reporter.tell, position.offsets, team.rank, team.size)
    chunks = Sampler(spec, Intake(spec, stream, share, letters, reporter.tell).chunks(), team, reporter)
    loop = StreamLoop(
        spec, trainee, LiveMetrics(spec, stream.live_rows, team), checkpointer, team, reporter, position
    )
    with closing(
        LagWatch(
            kafka.impatient(), stream.topic, lambda: loop.position.offsets, reporter, is_on=team.rank == 0
        )
    ) as watch:
        if not resumed:
            trainee.begin(base, site.parent_spec, chunks.sample)
        checkpointer.build_on(base)
        checkpointer.roll(lambda saved: watch.commit(saved.offsets))
        loop.run(chunks)


def predict(site: Site, work: PredictStream) -> NoReturn:
    requests, team, reporter = work.requests, site.team, site.reporter
    kafka, letters = _connect(site, requests)
    if team.rank == 0 and not kafka.committed(requests.topic):
        # All at once, because a partition without an offset is taken for a new one.
        kafka.commit(requests.topic, kafka.beginning(requests))
    team.gather("placed")
    offsets = kafka.committed(requests.topic)
    with long_import():
        from starloom.serving.following import Follower
        from starloom.serving.topics import answer_topic
    reporter.begin("loading")
    assert site.assignment.served
    follower = Follower(site.assignment.served, site.own_stores, reporter.say, reporter.pulse)
    share = TopicShare(kafka, requests, reporter.tell, offsets, team.rank, team.size)
    reporter.say(f'Scoring "{requests.topic}" into "{work.scores}" with {team.describe()}.')
    asker = kafka.impatient()
    watch = LagWatch(
        asker,
        requests.topic,
        lambda: asker.committed(requests.topic),
        reporter,
        is_on=team.rank == 0,
    )
    with closing(watch):
        answer_topic(follower.predictor, share, TopicWriter(kafka, work.scores), letters, reporter)


class Copy:
    """Each worker copies a run of the partitions, one after another."""

    _MESSAGES = 16_384

    def __init__(self, site: Site, work: Stage, selection: Selection) -> None:
        assert work.spec.stream
        self._site, self._stream, self._selection = site, work.spec.stream, selection
        self._kafka, self._letters = _connect(site, self._stream)
        self._reader = TopicReader(self._kafka, self._stream, site.reporter.tell)
        self._ranges, self._rows = self._find_ranges(work.offsets), 0

    def batches(self) -> Iterator[pa.RecordBatch]:
        team, reader, partitions = self._site.team, self._reader, sorted(self._ranges)
        first, last = (len(partitions) * rank // team.size for rank in (team.rank, team.rank + 1))
        self._site.reporter.begin("staging")
        for partition in partitions[first:last]:
            span = self._ranges[partition]
            reader.add({partition: span.start})
            while reader.offsets[partition] < span.stop:
                most = self._MESSAGES if self._stream.format != "arrow" else 16
                if found := [m for m in reader.read(most, 0.1) if m.offset() < span.stop]:
                    for batch in filter(len, self._letters.sift(found, self._convert)):
                        self._rows += len(batch)
                        yield batch
                    self._site.reporter.advance(self._rows)
            reader.drop(partition)

    def result(self) -> Result:
        """Call on every worker, after `batches`."""
        rows, bad, gone = map(
            sum,
            zip(*self._site.team.gather([self._rows, self._letters.count, self._reader.gone]), strict=True),
        )
        if not rows:
            raise DataError(f'There are no good records in these offsets of "{self._stream.topic}".')
        return Result(
            samples=rows,
            dropped={key: count for key, count in {"max_bad": bad, "if_gone": gone}.items() if count},
            offsets={partition: span.stop for partition, span in self._ranges.items()},
        )

    def _convert(self, messages: Sequence[Message]) -> pa.RecordBatch:
        batch, _ = formats.parse(
            self._stream.format, [m.value() for m in messages], self._selection.all_columns
        )
        return convert(self._selection, batch) if len(batch) else batch

    def _find_ranges(self, given: dict[int, OffsetRange] | None) -> dict[int, OffsetRange]:
        topic, team = self._stream.topic, self._site.team
        starts, ends = (
            dict(team.gather(list(ask(topic).items()))[0])
            for ask in (self._kafka.earliest, self._kafka.latest)
        )
        for partition, span in (given or {}).items():
            if partition not in ends:
                raise DataError(f'offsets: "{topic}" has no partition {partition}.')
            if span.stop > ends[partition]:
                raise DataError(
                    f"offsets: partition {partition} ends at {ends[partition]:,}, before {span.stop:,}."
                )
        return (
            given
            if given is not None
            else {p: OffsetRange(start=starts[p], stop=end) for p, end in ends.items()}
        )


def _connect(site: Site, subscription: Subscription) -> tuple[Kafka, DeadLetters]:
    site.reporter.begin("connecting to Kafka")
    kafka = Kafka(site.kafka, subscription.group or site.assignment.group or "starloom")
    if place := subscription.dead_letter:
        return kafka, DeadLetters(subscription, kafka, site.user_stores, place)
    return kafka, DeadLetters(
        subscription, kafka, site.own_stores, locations.join(site.assignment.folder, "dead-letters")
    )


def _first_offsets(site: Site, kafka: Kafka, subscription: Subscription) -> Offsets:
    """Kept, because after a crash before the first checkpoint "latest" would mean a later place."""
    folder, store = site.assignment.folder, site.own_stores.at(site.assignment.folder)
    urls = [locations.join(folder, f"attempt-{n + 1}", "start.json") for n in range(site.assignment.attempt)]

    def find() -> bytes:
        for url in urls[:-1]:
            with suppress(NotFoundError):
                return store.read(url)
        store.write(urls[-1], io.BytesIO(content := _OFFSETS.dump_json(kafka.beginning(subscription))))
        return content

    return _OFFSETS.validate_json(site.team.gather("" if site.team.rank else find().decode())[0])
