"""Routes for users and their tokens."""

from fastapi import APIRouter, Response
from sqlalchemy import select

from starloom.errors import NotFoundError, SpecError
from starloom.server.catalog import Catalog
from starloom.server.people import find_user, issue_token
from starloom.server.routes.paging import Paging, each
from starloom.server.routes.parameters import Who
from starloom.server.tables import Token, User, now
from starloom.spec.access import REVEAL
from starloom.spec.api import Page
from starloom.spec.people import ADMIN, NewToken, TokenRequest, TokenView, UserName, UserRequest, UserView


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter()

    @router.get("/me")
    def show_caller(caller: Who) -> UserView:
        """With the roles that hold: an administrator owns every space."""
        return UserView.model_validate(caller, from_attributes=True)

    @router.get("/users")
    def list_users(caller: Who, paging: Paging) -> Page[UserView]:
        """Others than administrators see only themselves."""
        query = select(User) if caller.is_admin else select(User).filter_by(name=caller.name)
        with catalog.transaction() as session:
            return paging.of(session, query, each(_view), User.name)

    @router.put("/users/{name}")
    def put_user(caller: Who, name: UserName, request: UserRequest) -> UserView:
        caller.require_admin()
        if name == ADMIN and not request.is_admin:
            raise SpecError(f"{ADMIN} stands for the server's own token, and stays an administrator.")
        with catalog.transaction() as session:
            caller.record(session, "set user", name + " as administrator" * request.is_admin)
            return _view(session.merge(User(name=name, is_admin=request.is_admin)))

    @router.get("/users/{name}/tokens")
    def list_tokens(caller: Who, name: str, paging: Paging) -> Page[TokenView]:
        caller.require_admin(unless_named=name)
        with catalog.transaction() as session:
            query = select(Token).filter_by(user=find_user(session, name).name)
            view = each(lambda token: TokenView.model_validate(token, from_attributes=True))
            return paging.of(session, query, view, Token.created, Token.id)

    @router.post("/users/{name}/tokens", response_model=NewToken)
    def add_token(caller: Who, name: str, request: TokenRequest) -> Response:
        """Only administrators issue tokens, so that a stolen one cannot outlive its revocation."""
        caller.require_admin()
        with catalog.transaction() as session:
            new = issue_token(session, find_user(session, name), request)
            caller.record(session, "issue token", f"{new.id} for {name}")
        return Response(new.model_dump_json(context=REVEAL), media_type="application/json")

    @router.delete("/users/{name}/tokens/{token_id}")
    def revoke_token(caller: Who, name: str, token_id: str) -> TokenView:
        caller.require_admin(unless_named=name)
        with catalog.transaction() as session:
            if (token := session.get(Token, token_id)) is None or token.user != name:
                raise NotFoundError(f'{name} has no token "{token_id}".')
            token.revoked = token.revoked or now()
            caller.record(session, "revoke token", f"{token_id} of {name}")
            return TokenView.model_validate(token, from_attributes=True)

    return router


def _view(user: User) -> UserView:
    return UserView(name=user.name, is_admin=user.is_admin, roles={m.space: m.role for m in user.memberships})
