"""How the workers of a job talk to each other. This is the one module that imports Horovod."""

import importlib.util
import json
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Protocol

import numpy as np

from starloom.errors import StarloomError, UnavailableError
from starloom.jit import Array
from starloom.spec.supervised import Algorithm, Communication
from starloom.training.grid import Grid, Group
from starloom.training.seat import Seat
from starloom.training.shared_memory import SharedMemory

#: What one worker sends to another. Its arrays may differ in length from worker to worker, but not
#: in number, type or the shape of a row.
Parcel = Sequence[Array]

#: A collective costs Horovod milliseconds however small it is. So an array to be summed rides in
#: every parcel, unless that takes more than this many bytes in all.
_RIDE_ALONG_BYTES = 2 * 2**20


class Transport(Protocol):
    def alltoall(self, messages: list[list[Array]]) -> list[Array]:
        """Send each worker a message, given as runs of bytes. Returns the message from each."""


class Communicator:
    """Collectives over NumPy arrays. Every worker must make the same calls in the same order."""

    def __init__(self, rank: int = 0, size: int = 1, transport: Transport | None = None) -> None:
        self.rank, self.size, self._transport = rank, size, transport
        self.horovod = transport if isinstance(transport, Horovod) else None
        self.grid = Grid(size, size)
        #: Those that it was set up for.
        self.algorithms: list[Algorithm] = ["direct"]
        #: What the workers exchange through, in words.
        self.medium = transport and ("Gloo" if self.horovod else "shared memory")

    def exchange(
        self, parcels: Sequence[Parcel], sums: Sequence[Array] = ()
    ) -> tuple[list[Parcel], list[Array]]:
        """Send `parcels[r]` to worker r, and add up `sums`, which come out the same everywhere."""
        transport = self._transport
        if transport is None:
            return list(parcels), list(sums)
        reduced = {
            i: self.horovod.allreduce(array).numpy()
            for i, array in enumerate(sums)
            if self.horovod and array.nbytes * (self.size - 1) > _RIDE_ALONG_BYTES
        }
        riding = [array for i, array in enumerate(sums) if i not in reduced]
        own = [*riding, *parcels[self.rank]]
        messages = [[] if r == self.rank else _pack([*riding, *parcels[r]]) for r in range(self.size)]
        received = [
            own if r == self.rank else _unpack(message, own)
            for r, message in enumerate(transport.alltoall(messages))
        ]
        totals = (sum((r[i] for r in received[1:]), received[0][i]) for i in range(len(riding)))
        return (
            [arrays[len(riding) :] for arrays in received],
            [reduced[i] if i in reduced else next(totals) for i in range(len(sums))],
        )

    def describe(self) -> str:
        return (
            f"{self.size} Horovod workers, exchanging through {self.medium}" if self.medium else "one worker"
        )

    def sum(self, array: Array) -> Array:
        return self.exchange([()] * self.size, [array])[1][0]

    def join(self, rows: Array) -> Array:
        """Every worker's rows, by rank."""
        if self.horovod:
            return np.asarray(self.horovod.allgather(rows))
        return np.concatenate([part for [part] in self.exchange([[rows]] * self.size)[0]])

    def pair(self, array: Array) -> list[Array]:
        """The arrays, of one shape, of both of two workers.

        Gloo's allreduce alone uses both ways of a link at once. The other's bytes are the sum less one's own.
        """
        if not self.horovod:
            return [part for [part] in self.exchange([[array]] * 2)[0]]
        own, theirs = array.view(np.uint8), np.empty_like(array)
        np.subtract(np.asarray(self.horovod.allreduce(own)), own, out=theirs.view(np.uint8))
        return [theirs, array] if self.rank else [array, theirs]

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, by rank, as JSON would give it back."""
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(parcel[0].tobytes()) for parcel in self.exchange([[text]] * self.size)[0]]


def _pack(arrays: Parcel) -> list[Array]:
    runs = [np.array([len(array) for array in arrays], np.int64).view(np.uint8)]
    for array in arrays:
        runs.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        if padding := -array.nbytes % 8:
            runs.append(np.zeros(padding, np.uint8))
    return runs


def _unpack(message: Array, like: Parcel) -> list[Array]:
    arrays: list[Array] = []
    start = 8 * len(like)
    for length, model in zip(message[:start].view(np.int64).tolist(), like, strict=True):
        arrays.append(np.ndarray((length, *model.shape[1:]), model.dtype, message, start))
        start += arrays[-1].nbytes + -arrays[-1].nbytes % 8
    return arrays


def preload() -> None:
    """Import Horovod, if it is installed. This starts nothing."""
    with suppress(StarloomError):
        Horovod()


class Horovod:
    """Collectives over tensors, which stay on their device. A group must have been named to `connect`."""

    def __init__(self) -> None:
        import tensorflow

        try:
            import horovod.tensorflow
        except (ImportError, tensorflow.errors.NotFoundError) as error:
            raise StarloomError(
                f"Several workers need Horovod: run `starloom install-horovod`. ({error})"
            ) from None

        self.api, self._failure = horovod.tensorflow, tensorflow.errors.OpError
        #: The algorithm that its own allreduce has been switched to.
        self.built_in: Algorithm = "ring"
        self._sets: dict[Group | None, Any] = {None: self.api.global_process_set}

    def start(self, groups: Iterable[Group]) -> None:
        sets = {group: self.api.ProcessSet(group) for group in groups}
        self.api.init(process_sets=list(sets.values()))
        self._sets.update(sets.items())

    def alltoall(self, messages: list[list[Array]]) -> list[Array]:
        # Sent as 8-byte words, because Horovod counts elements in 32 bits.
        words = [sum(map(len, runs)) // 8 for runs in messages]
        content = np.concatenate([run for runs in messages for run in runs]).view(np.int64)
        with self._explained():
            received, lengths = self.api.alltoall(content, np.array(words, np.int32), name="exchange")
        return np.split(received.numpy().view(np.uint8), 8 * np.cumsum(lengths.numpy())[:-1])

    def allreduce(self, tensor: Any, group: Group | None = None) -> Any:
        with self._explained():
            return self.api.allreduce(tensor, op=self.api.Sum, name="sum", process_set=self._sets[group])

    def reducescatter(self, tensor: Any, group: Group) -> Any:
        with self._explained():
            return self.api.reducescatter(tensor, op=self.api.Sum, process_set=self._sets[group])

    def allgather(self, tensor: Any, group: Group | None = None) -> Any:
        with self._explained():
            return self.api.allgather(tensor, process_set=self._sets[group])

    def broadcast(self, tensor: Any, group: Group) -> Any:
        """From the group's first."""
        with self._explained():
            return self.api.broadcast(tensor, group[0], process_set=self._sets[group])

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._failure as error:
            raise UnavailableError(f"Another worker is gone: {error.message[:200]}") from None


@contextmanager
def connect(
    seat: Seat, *, shared_memory: bool, gpu: bool = False, gradients: Communication | None = None
) -> Iterator[Communicator]:
    """Join the other workers. Shared memory is for those that are all on one machine.

    :param gradients: how a supervised model's are summed.
    """
    rank, size = seat.rank, seat.size
    if size == 1:
        yield Communicator()
        return
    horovod, grid, wanted = Horovod(), Grid(size, seat.local_size), gradients and gradients.allreduce
    shared_memory = shared_memory and seat.is_all_here and not gpu and wanted in (None, "auto", "direct")
    algorithms: list[Algorithm] = ["ring" if gpu else "direct"]
    if wanted and wanted != "auto":
        algorithms = [wanted]
    elif gradients and gradients.sums_buckets and not shared_memory:
        algorithms = [each for each in grid.distinct() if not (gpu and each == "direct")]
    # Horovod's own torus needs NCCL, and holds for every allreduce. Its own hierarchy needs MPI.
    if gpu and wanted == "torus2d" and 1 < seat.local_size < size:
        horovod.built_in, os.environ["HOROVOD_TORUS_ALLREDUCE"] = "torus2d", "1"
    os.environ.update(
        seat.variables(),
        # The launcher notices stalls and deaths, and can say more about them than Horovod can.
        HOROVOD_STALL_CHECK_DISABLE="1",
        # Horovod's background thread wakes this often, in milliseconds, even with nothing to do.
        HOROVOD_CYCLE_TIME="50" if shared_memory else "1",
    )
    team = Communicator(rank, size, horovod)
    with hosting(seat):
        groups = {group for each in algorithms for axis in grid.lines(each) for group in axis}
        horovod.start(sorted(group for group in groups if len(group) < size))
        if shared_memory:
            mailboxes = SharedMemory(rank, size)
            mailboxes.open(team.gather(mailboxes.address))
        team.gather("connected")
    if shared_memory:
        team = Communicator(rank, size, mailboxes)
    team.grid, team.algorithms = grid, algorithms
    yield team
    team.gather("leaving")
    horovod.api.shutdown()


@contextmanager
def hosting(seat: Seat) -> Iterator[None]:
    """Horovod's rendezvous server cannot ask for a token, so it should live only until all have met."""
    with seat.listener or nullcontext():
        if seat.rank or not seat.listener or not importlib.util.find_spec("horovod"):
            yield
            return
        from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

        with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, 0) as server:
            server.socket.close()
            server.socket = seat.listener
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            yield
            server.shutdown()
