"""Users and their tokens."""

from datetime import datetime

from starloom.client.connection import Connection, path_of
from starloom.spec.people import NewToken, TokenRequest, TokenView, UserRequest, UserView
from starloom.spec.schema import validate


class Users:
    def __init__(self, connection: Connection) -> None:
        self._call, self._pages = connection.call, connection.pages

    def me(self) -> UserView:
        return self._call(UserView, "GET", "me")

    def all(self) -> list[UserView]:
        return self._pages(UserView, "users")

    def add(self, name: str, *, is_admin: bool = False) -> UserView:
        return self._call(UserView, "PUT", path_of("users", name), UserRequest(is_admin=is_admin))

    def tokens(self, name: str) -> list[TokenView]:
        return self._pages(TokenView, path_of("users", name, "tokens"))

    def issue_token(self, name: str, label: str = "", expires: datetime | None = None) -> NewToken:
        request = validate(TokenRequest, {"label": label, "expires": expires}, name)
        return self._call(NewToken, "POST", path_of("users", name, "tokens"), request)

    def revoke_token(self, name: str, token_id: str) -> TokenView:
        return self._call(TokenView, "DELETE", path_of("users", name, "tokens", token_id))
