"""The one way to reach the server, for operators, the command line and users' own programs."""

from starloom.client.http import Client

__all__ = ["Client"]
