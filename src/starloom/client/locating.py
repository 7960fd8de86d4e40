"""Finding the files at a user's locations: stores are listed from here, and mounts by the server."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from starloom.client.connection import Connection, path_of
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.datasets import Contents
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.mounts import KnownFiles
from starloom.storage.pinning import pin
from starloom.storage.store import Listing
from starloom.storage.stores import COMMAND_PATIENCE, Stores


def locate(connection: Connection, samples: Iterable[str], access: Access) -> Snapshot:
    stores, known = Stores(access, COMMAND_PATIENCE), []

    @cache
    def label_of(reference: str) -> str:
        """Asked once, so that "latest" means one version throughout."""
        contents = connection.call(Contents, "GET", path_of("datasets", reference, "files"))
        known.extend(contents.files)
        return contents.dataset

    def exact(location: str) -> str:
        if locations.scheme_of(location) != "dataset":
            return location
        reference, path = locations.split(location)
        return locations.join(f"dataset://{label_of(reference)}", path)

    def store_at(location: str) -> Listing:
        return mounted if locations.is_mounted(location) else stores.at(location)

    places = [exact(locations.resolve(location, Path())) for location in samples]
    if "drive" in map(locations.scheme_of, places):
        known += connection.call(list[File], "GET", "drive")
    mounted = KnownFiles(known)
    return pin(places, store_at)
