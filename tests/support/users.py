"""Users of a running server."""

import json

import httpx

from starloom.client import Client


def enrol(admin, home, name, **roles):
    """A new user's client, with their `token` and a bare `http` client as attributes."""
    admin.users.add(name)
    for space, role in roles.items():
        admin.create_space(space)
        admin.set_role(space, name, role)
    token = admin.users.issue_token(name).token.get_secret_value()
    url = json.loads((home / "server.json").read_text())["url"]
    client = Client(url, token)
    client.token = token
    client.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False)
    return client
