"""The list of models, a model's page, and versions side by side."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Response

from starloom.errors import NotFoundError, SpecError
from starloom.plugins.charts import charts_of
from starloom.plugins.rendering import ROWS, every, page, spreadsheet
from starloom.plugins.visitors import Visitor
from starloom.spec.api import DEFAULT_SPACE, VersionView
from starloom.spec.events import ScalarView
from starloom.spec.lineage import LinkView

router = APIRouter(prefix="/models")

_MOST_COMPARED, _LINKS_SHOWN = 6, 168


@router.get("")
def list_models(client: Visitor, space: str = "", cursor: str | None = None) -> Response:
    me = client.users.me()
    space = space or (DEFAULT_SPACE if DEFAULT_SPACE in me.roles else min(me.roles, default=""))
    found = client.within(space).models(limit=ROWS, cursor=cursor) if space else []
    return page("models", me=me, space=space, models=found, cursor=cursor)


@router.get("/{name}")
def show_model(client: Visitor, name: str, space: str, cursor: str | None = None) -> Response:
    me, client = client.users.me(), client.within(space)
    if not (versions := client.versions(name, limit=ROWS, cursor=cursor)):
        return page("no_model", me=me, name=name, space=space)
    model, links = client.model(name), list[LinkView]()
    if any(version.lineage for version in versions):
        with suppress(NotFoundError):
            links = client.lineages.links(name, limit=_LINKS_SHOWN)[::-1]
    served = client.version(model.served) if model.served else None
    shown = {"versions": versions, "links": links, "charts": charts_of(_courses(versions)), "cursor": cursor}
    return page("model", me=me, model=model, served=served, **shown)


@router.get("/{name}/versions.csv")
def export_versions(client: Visitor, name: str, space: str) -> Response:
    plain = [
        "model",
        "status",
        "lineage",
        "parent",
        "job",
        "samples",
        "created",
        "data_start",
        "data_end",
        "refusal",
    ]
    rows = [
        ([getattr(version, field) for field in plain], version.metrics)
        for version in every(partial(client.within(space).versions, name))
    ]
    metrics = list(dict.fromkeys(metric for _, some in rows for metric in some))
    return spreadsheet(name, [*plain, *metrics], ([*row, *map(some.get, metrics)] for row, some in rows))


@router.get("/{name}/compare")
def compare(client: Visitor, name: str, space: str, version: Annotated[list[str], Query()] = []) -> Response:  # noqa: B006
    if not 1 <= len(version) <= _MOST_COMPARED:
        raise SpecError(f"Tick up to {_MOST_COMPARED} versions to see them side by side.")
    versions = sorted(map(client.within(space).version, version), key=lambda each: each.created)
    specs = _rows([dict(_flat(each.spec.model_dump(mode="json"))) for each in versions])
    settings = {
        key: values for key, values in specs.items() if len(versions) == 1 or len(set(map(repr, values))) > 1
    }
    metrics = _rows([each.metrics for each in versions])
    return page(
        "compare",
        me=client.users.me(),
        name=name,
        space=space,
        versions=versions,
        metrics=metrics,
        settings=settings,
    )


@router.post("/{name}/promote")
def promote(client: Visitor, name: str, space: str, version: Annotated[str, Form()]) -> dict[str, str]:
    return _now_serving(client.within(space).pin_version(version))


@router.post("/{name}/rollback")
def roll_back(client: Visitor, name: str, space: str, version: Annotated[str, Form()]) -> dict[str, str]:
    """From the version that the page showed, so that a second click does not go back again."""
    return _now_serving(client.within(space).roll_back(name, version))


@router.post("/{name}/unpin")
def unpin(client: Visitor, name: str, space: str) -> dict[str, str]:
    return _now_serving(client.within(space).unpin(name))


def _now_serving(version: VersionView) -> dict[str, str]:
    return {"message": f"{version.model} is served now."}


def _courses(versions: Sequence[VersionView]) -> Iterator[ScalarView]:
    """Each metric, over the time at which the versions' data ends."""
    ends = sorted(
        ((v.data_end or v.created, v.metrics) for v in versions if v.lineage != "replaced"),
        key=lambda pair: pair[0],
    )
    for name in sorted(
        {name for _, metrics in ends for name in metrics}, key=lambda name: ("/" in name, name)
    ):
        steps, values = zip(
            *((int(end.timestamp()), some[name]) for end, some in ends if name in some), strict=True
        )
        runs = dict.fromkeys(("means", "lows", "highs"), values)
        yield ScalarView(
            name=name, count=len(steps), latest=values[-1], attempts=[1] * len(steps), steps=steps, **runs
        )


def _rows(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {key: [column.get(key) for column in columns] for some in columns for key in some}


def _flat(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value not in (None, []):
            yield prefix + key, value
