"""Finding a dataset's columns. The client does so, because the server never opens a user's files."""

from collections.abc import Mapping
from contextlib import suppress

from starloom.client.connection import Connection
from starloom.spec.access import Access, Credentials, Links
from starloom.spec.data import Format
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.stores import COMMAND_PATIENCE

_FILES_TRIED = 3


def columns_of(connection: Connection, files: Mapping[str, File], access: Access) -> dict[str, str]:
    """Each one's type, in the first rows of the largest file of samples. Empty without the training extra."""
    readable = [file for file in files.values() if file.size and not file.url.startswith("dataset:")]
    for file in sorted(readable, key=lambda file: -file.size)[:_FILES_TRIED]:
        # A dataset may hold anything, such as images, and none of it may fail the upload.
        with suppress(Exception):
            from starloom.feed.profile import Profile
            from starloom.storage.inputs import InputFiles

            snapshot = Snapshot(files=[file])
            links = connection.call(Links, "POST", "mounts", snapshot) if snapshot.is_from_drive else {}
            source = InputFiles(Credentials(user=access, links=links).model_copy, COMMAND_PATIENCE)
            return {
                name: column.type
                for name, column in Profile(snapshot, source, Format(), most=1).columns.items()
            }
    return {}
