"""Routes for spaces, their members and the server's settings."""

import httpx
from fastapi import APIRouter
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from starloom import __version__
from starloom.errors import SpecError
from starloom.server import stores
from starloom.server.catalog import Catalog
from starloom.server.owners import AirflowApi
from starloom.server.people import find_user
from starloom.server.routes.paging import Paging, each
from starloom.server.routes.parameters import Who
from starloom.server.tables import Airflow, Member, Quota, Space, StoreRow
from starloom.spec import api
from starloom.spec.people import RoleRequest
from starloom.spec.resources import QuotaRequest
from starloom.spec.schema import Name


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    def health(caller: Who) -> api.Health:
        return {"version": __version__, "user": caller.name}

    @router.get("/spaces")
    def list_spaces(caller: Who, paging: Paging) -> api.Page[api.SpaceView]:
        with catalog.transaction() as session:
            query = select(Space.name).where(Space.name.in_(caller.roles))
            return paging.of(session, query, each(lambda name: _view(session, name)), Space.name)

    @router.put("/spaces/{name}")
    def create_space(caller: Who, name: Name) -> api.SpaceView:
        """It starts with the store in the home, and never with another space's keys."""
        caller.require_admin()
        with catalog.transaction() as session:
            if session.get(Space, name) is None:
                session.add(Space(name=name, store=session.query(StoreRow).filter_by(location=None).one()))
                caller.record(session, "create space", name)
            return _view(session, name)

    @router.put("/spaces/{name}/members/{user}")
    def set_role(caller: Who, name: str, user: str, request: RoleRequest) -> api.SpaceView:
        caller.enter(name, "owner")
        with catalog.transaction() as session:
            session.merge(Member(space=name, user=find_user(session, user).name, role=request.role))
            caller.record(session, "set role", f"{user} is {request.role} of {name}")
            return _view(session, name)

    @router.delete("/spaces/{name}/members/{user}")
    def remove_member(caller: Who, name: str, user: str) -> api.SpaceView:
        caller.enter(name, "owner")
        with catalog.transaction() as session:
            if member := session.get(Member, (name, find_user(session, user).name)):
                session.delete(member)
                caller.record(session, "remove member", f"{user} from {name}")
            return _view(session, name)

    @router.put("/spaces/{name}/quotas/{kind}")
    def set_quota(caller: Who, name: str, kind: Name, request: QuotaRequest) -> api.SpaceView:
        caller.require_admin()
        caller.enter(name, "owner")
        with catalog.transaction() as session:
            session.execute(delete(Quota).filter_by(space=name, kind=kind))
            if request.amount is not None:
                session.add(Quota(space=name, kind=kind, amount=request.amount))
            caller.record(session, "set quota", f"{kind} is {request.amount} for {name}")
            return _view(session, name)

    @router.put("/store")
    def set_store(caller: Who, request: api.StoreRequest, space: str | None = None) -> api.SpaceView:
        """The space's new jobs write there. Older versions stay where they are."""
        caller.require_admin()
        space, wanted = caller.enter(space, "owner"), stores.try_out(catalog, StoreRow, request)
        with catalog.transaction() as session:
            session.get_one(Space, space).store = stores.save(session, catalog, wanted)
            caller.record(session, "set store", f"{wanted.url} for {space}")
            return _view(session, space)

    @router.put("/airflow")
    def watch_airflow(caller: Who, login: api.AirflowLogin) -> None:
        caller.require_admin()
        try:
            AirflowApi(login).log_in()
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            raise SpecError(f"Logging in to Airflow at {login.url} failed: {error}") from None
        with catalog.transaction() as session:
            session.merge(Airflow(url=login.url.rstrip("/"), sealed_login=catalog.seal(login)))

    return router


def _view(session: Session, name: str) -> api.SpaceView:
    members = {
        member.user: member.role for member in session.scalars(select(Member).where(Member.space == name))
    }
    quotas = {quota.kind: quota.amount for quota in session.scalars(select(Quota).filter_by(space=name))}
    return api.SpaceView(
        name=name, store=session.get_one(Space, name).store.url, members=members, quotas=quotas
    )
