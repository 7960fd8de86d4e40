"""The user's own drive."""

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from starloom.client.connection import Connection
from starloom.errors import NotFoundError, SpecError
from starloom.spec import api, locations
from starloom.spec.access import Access
from starloom.spec.datasets import MAX_UPLOAD_BYTES, check_path
from starloom.spec.snapshot import File, Snapshot
from starloom.storage.pinning import by_relative_path, pin
from starloom.storage.stores import COMMAND_PATIENCE, Stores

_UPLOADS = 4


class Drive:
    """A path may be given with or without `drive://`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def files(self, path: str = "") -> list[File]:
        return self._connection.pages(File, "drive", path=_inner(path) or None)

    def put(self, source: str, folder: str = "", access: Access | None = None) -> list[str]:
        """Copy a file, or the samples in a folder or glob, into a folder. Gives their URLs."""
        stores, source = (
            Stores(access or Access.from_environment(), COMMAND_PATIENCE),
            locations.resolve(source, Path()),
        )
        return self.put_files(by_relative_path([source], pin([source], stores.at)), folder, stores)

    def put_files(self, files: Mapping[str, File], folder: str, stores: Stores) -> list[str]:
        paths = {
            check_path(locations.join(_inner(folder), path).lstrip("/")): file for path, file in files.items()
        }
        for file in paths.values():
            if file.size > MAX_UPLOAD_BYTES:
                raise SpecError(
                    f"{file.url} is over {MAX_UPLOAD_BYTES >> 30} GiB. Split it, or register it in place."
                )

        def upload(path: str, file: File) -> str:
            self._connection.upload("drive/file", stores.at(file.url).open(file), file.size, path=path)
            return f"drive://{path}"

        with ThreadPoolExecutor(_UPLOADS) as pool:
            return list(pool.map(upload, paths, paths.values()))

    def get(self, path: str, folder: str = ".", access: Access | None = None) -> list[str]:
        """Copy a file, or what is in a folder, out of the drive. Gives the copies' locations."""
        if not (files := self.files(path)):
            raise NotFoundError(f"drive://{_inner(path)} does not exist.")
        folder = locations.resolve_output(folder, Path())
        store, copies = Stores(access or Access.from_environment(), COMMAND_PATIENCE).at(folder), []
        for name, file in by_relative_path([f"drive://{_inner(path)}"], Snapshot(files=files)).items():
            with tempfile.TemporaryFile() as content:
                self._connection.download("drive/file", content, path=_inner(file.url))
                copies.append(locations.join(folder, check_path(name)))
                store.write(copies[-1], content)
        return copies

    def remove(self, path: str) -> int:
        """A file or a folder. Gives how many files went. Dataset versions keep theirs."""
        return self._connection.call(int, "DELETE", "drive", path=_inner(path))

    def set_store(self, url: str, access: Access) -> str:
        request = api.StoreRequest(url=locations.resolve(url, Path()), access=access)
        return self._connection.call(str, "PUT", "drive/store", request)


def _inner(path: str) -> str:
    return path.removeprefix("drive://").strip("/")
