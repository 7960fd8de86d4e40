"""The list of datasets, a dataset's page, and requests for access."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Form, Response

from starloom.plugins.rendering import ROWS, page
from starloom.plugins.visitors import Visitor
from starloom.spec.schema import check_name

router = APIRouter(prefix="/datasets")

_RECENT = 20

Text = Annotated[str, Form()]


@router.get("")
def list_datasets(client: Visitor, cursor: str | None = None) -> Response:
    found, asked = client.datasets.latest(limit=ROWS, cursor=cursor), client.datasets.grants(pending=True)
    return page("datasets", me=client.users.me(), datasets=found, grants=asked, cursor=cursor)


@router.post("")
def request_access(client: Visitor, name: Text, reason: Text = "") -> dict[str, str]:
    client.datasets.request(name := check_name(name.strip()), reason)
    return {"message": f'If there is a dataset "{name}", its owner now sees your request.'}


@router.get("/{name}")
def show_dataset(client: Visitor, name: str, version: str = "", cursor: str | None = None) -> Response:
    datasets = client.datasets
    versions = datasets.versions(name, newest_first=True, limit=_RECENT, cursor=cursor)
    chosen = f"{name}@{version}" if version or not versions else versions[0].dataset
    return page(
        "dataset",
        me=client.users.me(),
        name=name,
        versions=versions,
        chosen=chosen,
        columns=datasets.columns(chosen),
        jobs=client.jobs(everywhere=True, dataset=name, limit=_RECENT),
        grants=datasets.grants(name),
        audit=datasets.audit(name, limit=_RECENT),
        cursor=cursor,
    )


@router.post("/{name}/approve")
def approve(
    client: Visitor, name: str, user: Text, days: Annotated[int, Form(ge=0, le=36500)] = 0
) -> dict[str, str]:
    client.datasets.approve(name, user, datetime.now(UTC) + timedelta(days=days) if days else None)
    return {"message": f'{user} may read "{name}" {f"for {days} days" if days else "until you revoke that"}.'}


@router.post("/{name}/refuse")
def refuse(client: Visitor, name: str, user: Text) -> dict[str, str]:
    client.datasets.revoke(name, user)
    return {"message": f'{user} may not read "{name}".'}
