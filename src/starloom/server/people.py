"""Who a caller is, and what each role may do."""

import hashlib
import secrets
from dataclasses import dataclass, replace
from typing import Self

from pydantic import SecretStr
from sqlalchemy import select
from sqlalchemy.orm import Session

from starloom.errors import ForbiddenError, NotFoundError, SpecError
from starloom.server.tables import AuditEntry, Space, Token, User, now
from starloom.spec.api import DEFAULT_SPACE
from starloom.spec.people import TOKEN_PREFIX, NewToken, Role, TokenRequest, includes


@dataclass(frozen=True)
class Caller:
    name: str
    is_admin: bool
    #: By space. An administrator owns every space.
    roles: dict[str, Role]
    #: The administrator whose token acts as this user.
    through: str | None = None

    @classmethod
    def named(cls, session: Session, name: str) -> Self:
        user = find_user(session, name)
        if user.is_admin:
            return cls(name, True, dict.fromkeys(session.scalars(select(Space.name)), "owner"))
        return cls(name, False, {member.space: member.role for member in user.memberships})

    def acting_as(self, session: Session, name: str) -> "Caller":
        """An administrator could issue a token for anyone, so this gives them nothing more."""
        if not self.is_admin:
            raise ForbiddenError(
                f"Only an administrator's token acts as another user, and this is {self.name}'s."
            )
        if session.get(User, name) is None:
            raise ForbiddenError(
                f'"{name}" is not a user of Starloom. Ask an administrator to run `starloom users add`.'
            )
        return replace(Caller.named(session, name), through=self.name if name != self.name else None)

    def is_at_least(self, role: Role, space: str) -> bool:
        return includes(self.roles.get(space), role)

    def enter(self, space: str | None, role: Role) -> str:
        """The space that is meant, if the caller has this role there. To others it does not exist."""
        if not space and DEFAULT_SPACE not in self.roles and len(self.roles) != 1:
            if not self.roles:
                raise ForbiddenError(f"{self.name} is in no space. Ask a space's owner to add you.")
            raise SpecError(
                f"Choose a space with --space or STARLOOM_SPACE: {', '.join(sorted(self.roles))}."
            )
        space = space or (DEFAULT_SPACE if DEFAULT_SPACE in self.roles else min(self.roles))
        if space not in self.roles:
            raise NotFoundError(f'There is no space "{space}", or {self.name} is not in it.')
        if not self.is_at_least(role, space):
            raise ForbiddenError(
                f'{self.name} is a {self.roles[space]} of "{space}", and this needs its {role}.'
            )
        return space

    def require_admin(self, unless_named: str | None = None) -> None:
        if not self.is_admin and self.name != unless_named:
            raise ForbiddenError("Only an administrator may do this.")

    def record(self, session: Session, action: str, detail: str = "", dataset: str | None = None) -> None:
        """Add to the audit log, in the transaction of the deed itself."""
        detail += f" (with a token of {self.through})" if self.through else ""
        session.add(AuditEntry(user=self.name, action=action, dataset=dataset, detail=detail))


def find_user(session: Session, name: str) -> User:
    if user := session.get(User, name):
        return user
    raise NotFoundError(f'There is no user "{name}".')


def issue_token(session: Session, user: User, request: TokenRequest) -> NewToken:
    new = NewToken(id=secrets.token_hex(6), token=SecretStr(TOKEN_PREFIX + secrets.token_urlsafe(32)))
    hashed = _hash(new.token.get_secret_value())
    session.add(Token(id=new.id, user=user.name, sha256=hashed, label=request.label, expires=request.expires))
    return new


def holder_of(session: Session, token: str) -> str | None:
    found = session.scalar(select(Token).where(Token.sha256 == _hash(token), Token.revoked.is_(None)))
    return found.user if found and not (found.expires and found.expires <= now()) else None


def _hash(token: str) -> str:
    """A token is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode()).hexdigest()
