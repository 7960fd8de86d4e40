"""What a job asks of the cluster, and the spaces' quotas."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from starloom.spec.schema import Bytes, Name, Record, Seconds, Section

#: high: within the space's quota, and never evicted for another job
#: low:  on whatever is idle
#: auto: high while the quota covers it, and low beyond that
Priority = Literal["high", "low", "auto"]

#: What quotas are counted in, besides GPU types: cores of jobs without GPUs, and a machine's job slots.
CPU, SLOT = "cpu", "slot"


class Resources(Section):
    workers: int = Field(default=1, ge=1, le=1024)
    min_workers: int | None = Field(default=None, ge=1)
    priority: Priority = "auto"
    #: One for each worker: of this type, or true where the cluster has only one.
    gpu: StrictBool | Name = False
    gdr: Literal["required", "preferred", "off"] = "preferred"
    cpus: float | None = Field(default=None, ge=0.001, le=1024)
    memory: Annotated[Bytes, Field(ge=2**20, le=2**50)] | None = None
    image: str | None = Field(default=None, max_length=512, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:/@-]*$")
    threads: int | None = Field(default=None, ge=1, le=1024)
    shared_memory: bool = True
    restarts: int = Field(default=5, ge=0)
    stall_timeout: Seconds = 600.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.min_workers or 1) > self.workers:
            raise ValueError(f"min_workers is {self.min_workers}, which is more than workers.")
        if self.gdr == "required" and not self.gpu:
            raise ValueError('gdr is "required", which needs a gpu.')
        if self.gpu in (CPU, SLOT):
            raise ValueError(f'gpu: "{self.gpu}" is not a GPU type. Leave the key out to run without one.')
        return self


class QuotaRequest(Section):
    #: None takes the quota away.
    amount: int | None = Field(default=None, ge=0, le=10**6)


class Layout(Record):
    """How one attempt's workers are laid out."""

    workers: int
    #: Each holds as many workers as the others. The server's own machine counts as one.
    pods: int = 1
    #: What the planner has set aside on each node.
    placement: dict[str, int]
    image: str | None = None
