"""Reading a dataset or a drive through the links that the server made for one job."""

from collections.abc import Callable

from starloom.errors import NotFoundError, UnavailableError
from starloom.spec.access import Links
from starloom.spec.snapshot import File
from starloom.storage.signed import read_signed
from starloom.storage.store import Readable, retrying


class Mounts(Readable):
    """A URL is only ever looked up, and never joined to a path, so none can lead out of its mount."""

    def __init__(self, links: Links, renew: Callable[[], Links], patience: float) -> None:
        self._links, self._renew, self._retry = links, renew, retrying(patience)

    def link_of(self, file: File) -> File:
        if file.url not in self._links:
            raise NotFoundError(f"{file.url} is not mounted for this job.")
        return self._links[file.url]

    def read_range(self, file: File, start: int, stop: int) -> bytes:
        """For a file whose link is a signed URL."""

        def read() -> bytes:
            link = self.link_of(file)
            try:
                return read_signed(link.url, link.model_copy(update={"url": file.url}), start, stop)
            except UnavailableError:
                self._links = self._renew()
                raise

        return self._retry(read)
