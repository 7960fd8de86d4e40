"""Routes for the caller's own drive. None takes a user's name, so none can reach another's."""

import tempfile

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from starloom.errors import StarloomError
from starloom.server import drives, stores
from starloom.server.catalog import Catalog
from starloom.server.routes.paging import Paging, each
from starloom.server.routes.parameters import Who
from starloom.server.tables import DriveFile, DriveStore, now
from starloom.spec.api import Page, StoreRequest
from starloom.spec.datasets import InnerPath
from starloom.spec.snapshot import File
from starloom.storage.stores import COMMAND_PATIENCE

_CHUNK_BYTES = 8 * 2**20
_BYTES = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


def routes(catalog: Catalog) -> APIRouter:
    router = APIRouter(prefix="/drive")

    @router.get("")
    def list_drive(caller: Who, paging: Paging, path: InnerPath | None = None) -> Page[File]:
        with catalog.transaction() as session:
            return paging.of(
                session, drives.below(caller.name, path), each(lambda entry: entry.file), DriveFile.path
            )

    @router.delete("")
    def remove_from_drive(caller: Who, path: InnerPath) -> int:
        """A file or a folder. Gives how many files went."""
        with catalog.transaction() as session:
            return drives.remove(session, caller.name, path)

    @router.put("/file", openapi_extra={"requestBody": _BYTES})
    async def upload(caller: Who, path: InnerPath, request: Request) -> File:
        with tempfile.TemporaryFile() as content:
            try:
                async for chunk in request.stream():
                    await run_in_threadpool(content.write, chunk)
            except OSError as error:
                raise StarloomError(f"The server cannot hold the upload: {error.strerror}.") from None
            return await run_in_threadpool(drives.put, catalog, caller.name, path, content, content.tell())

    @router.get("/file", response_class=StreamingResponse, responses={200: _BYTES})
    def download(caller: Who, path: InnerPath) -> StreamingResponse:
        with catalog.transaction() as session:
            blob = drives.find(session, caller.name, path).blob
            file, row = blob.file, blob.store
        source = catalog.open_store(row, COMMAND_PATIENCE).open(file)
        return StreamingResponse(
            iter(lambda: source.read(_CHUNK_BYTES), b""),
            media_type="application/octet-stream",
            headers={"Content-Length": str(file.size)},
        )

    @router.put("/store")
    def set_drive_store(caller: Who, request: StoreRequest) -> str:
        """Everyone's new uploads go there. Older ones stay where they are."""
        caller.require_admin()
        wanted = stores.try_out(catalog, DriveStore, request)
        with catalog.transaction() as session:
            row = stores.save(session, catalog, wanted)
            row.chosen = now()
            session.add(row)
            caller.record(session, "set store", f"{row.url} for drives")
        return row.url

    return router
