"""Finding the files at a user's locations: stores are listed from here, and mounts by the server."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from starloom.client.connection import Connection, path_of
from starloom.errors import NotFoundError
from starloom.spec import locations
from starloom.spec.access import Access
from starloom.spec.datasets import Contents
from starloom.spec.schema import check_name
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.pinning import pin
from starloom.storage.store import Listing
from starloom.storage.stores import COMMAND_PATIENCE, Stores


def locate(connection: Connection, samples: Iterable[str], access: Access, *, whole: bool) -> Snapshot:
    stores, known = Stores(access, COMMAND_PATIENCE), []

    @cache
    def label_of(reference: str) -> str:
        """Asked once, so that "latest" means one version throughout."""
        check_name(reference.partition("@")[0])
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
        known += connection.pages(File, "drive")
    mounted = _KnownFiles(known)
    return pin(places, store_at, whole=whole)


class _KnownFiles:
    """The files of a dataset version or a drive, to be pinned like a store's."""

    def __init__(self, files: list[File]) -> None:
        self._files = {file.url: file for file in files}

    def stat(self, url: str) -> File:
        if url not in self._files:
            raise NotFoundError(f"{url} does not exist.")
        return self._files[url]

    def list(self, folder: str, wanted: Callable[[str], bool] = bool) -> Iterator[File]:
        return (file for url, file in self._files.items() if url.startswith(f"{folder}/"))
