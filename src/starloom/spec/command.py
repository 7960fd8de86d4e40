"""The spec of a job that runs any command on each of its workers."""

import re
import shlex
from typing import Annotated

from pydantic import Field, field_validator

from starloom.spec.recipe import Checkpoints
from starloom.spec.resources import Resources
from starloom.spec.schema import Name, Section, one_or_many

_SET_FOR_EACH_RANK = r"(HOROVOD_(LOCAL_|CROSS_)?|LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)"


class CommandSpec(Section):
    name: Name
    #: A program and its arguments. No shell reads them.
    command: list[str] = Field(min_length=1)
    #: Locations, by the name of the folder that they are mounted as.
    inputs: dict[Name, Annotated[list[str], one_or_many, Field(min_length=1)]] = {}
    #: Globs of further text files that go with the command.
    files: Annotated[list[str], one_or_many] = []
    #: Whoever may see the job sees these, so they are no place for secrets.
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = {}
    checkpoints: Checkpoints = Checkpoints()
    resources: Resources = Resources()

    @field_validator("command", mode="before")
    @classmethod
    def _allow_one_line(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        words = shlex.split(given)
        if operators := {"|", "||", "&&", ";", "<", ">", ">>"}.intersection(words):
            raise ValueError(f'no shell reads this, so "{min(operators)}" would do nothing. Run a .sh file.')
        return words

    @field_validator("env")
    @classmethod
    def _check_env(cls, given: dict[str, str]) -> dict[str, str]:
        for name in given:
            if re.fullmatch(_SET_FOR_EACH_RANK, name):
                raise ValueError(f"{name} is set for each worker. Change resources.workers instead.")
        return given
