"""Saving and resuming calls of `model.fit`. A resumed program makes them all again."""

import sys
from itertools import count
from pathlib import Path
from typing import Any

import keras
import numpy as np
from safetensors.numpy import load_file, save_file

from starloom import job
from starloom.training.communicator import Communicator
from starloom.training.descent import assign, named, random_states_of, values_of

#: What such as EarlyStopping, ReduceLROnPlateau and ModelCheckpoint carry from one epoch to the next.
_COUNTERS = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")
_FINISHED = sys.maxsize

_fits = count()
#: The last saved state of each call, by its file's name.
_states = (
    {path.name: load_file(path) for path in folder.glob("fit-*.safetensors")}
    if (folder := job.restored())
    else {}
)


def _add_states(folder: Path) -> None:
    for name, state in _states.items():
        save_file(state, folder / name)


job.on_saving.append(_add_states)


class Keeper(keras.callbacks.Callback):  # type: ignore[misc]
    """The last of the callbacks."""

    def __init__(self, team: Communicator, others: list[Any]) -> None:
        super().__init__()
        self._team, self._others, self._name = team, others, f"fit-{next(_fits)}.safetensors"

    def on_train_begin(self, logs: Any = None) -> None:
        self._variables = named("model", self.model.weights) | named(
            "optimizer", self.model.optimizer.variables
        )
        self._random_states, self._epoch = random_states_of(self.model), 0
        if self._name in _states:
            self._restore()
        else:
            self._follow_worker_0()
        job.is_preempted()  # from now on, it is given time to end its epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Dropout then differs between workers, and is the same after resuming."""
        random = np.random.default_rng([epoch, self._team.rank, self._seed])
        for state in self._random_states:
            state.assign(random.integers(2**30, size=state.shape))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if job.wants_checkpoint() and not self.model.stop_training:
            self._save(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        if self._team.rank == 0 and self._epoch != _FINISHED:
            self._save(_FINISHED)

    def _save(self, epoch: int) -> None:
        more: dict[str, Any] = {"epoch": epoch, "seed": self._seed}
        for number, other in enumerate(self._others):
            more |= {f"{number}/{key}": getattr(other, key, None) for key in _COUNTERS}
            more |= {
                f"{number}/weights/{i}": w for i, w in enumerate(getattr(other, "best_weights", None) or ())
            }
        arrays = {
            key: np.array(v) for key, v in more.items() if isinstance(v, int | float | np.number | np.ndarray)
        }
        _states[self._name] = values_of(self._variables) | arrays
        with job.saving():
            pass

    def _restore(self) -> None:
        assign(self._variables, state := _states[self._name])
        self._epoch, self._seed = int(state["epoch"]), int(state["seed"])
        self.model._initial_epoch = self._epoch  # as Keras's own BackupAndRestore does
        for number, other in enumerate(self._others):
            for key in _COUNTERS:
                if f"{number}/{key}" in state:
                    setattr(other, key, state[f"{number}/{key}"].item())
            if f"{number}/weights/0" in state:
                other.best_weights = [state[f"{number}/weights/{i}"] for i in range(len(self.model.weights))]

    def _follow_worker_0(self) -> None:
        team = self._team
        self._seed = team.gather(sum(int(state.numpy()[0]) for state in self._random_states) % 2**31)[0]
        for name, value in values_of(self._variables).items():
            own = np.array(value if team.rank == 0 else np.zeros_like(value), float)
            self._variables[name].assign(team.sum(own.reshape(-1)).reshape(value.shape).astype(value.dtype))
