"""`starloom serve`."""

import gc
import os
import secrets
import sys
from typing import Annotated

import typer

from starloom.cli.options import Reference
from starloom.cli.output import AsJson, err, show
from starloom.client import Client
from starloom.cluster.environment import job_settings, process_settings
from starloom.errors import SpecError
from starloom.home import home, write_private
from starloom.listening import listen
from starloom.spec.access import Access
from starloom.spec.resources import Resources
from starloom.storage.stores import COMMAND_PATIENCE, Stores


def serve(
    model: Reference,
    host: Annotated[str, typer.Option(help="Put TLS in front of any other than loopback.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8500,
    as_json: AsJson = False,
) -> None:
    """Score requests over HTTP. A bare name follows what is served. The token is $STARLOOM_SERVE_TOKEN."""
    # The inter-op pool would only add a hand-over between threads to each batch.
    settings = process_settings() | job_settings(Resources(threads=1)) | {"TF_NUM_INTEROP_THREADS": "-1"}
    if not settings.items() <= os.environ.items():  # some are read only when a process starts
        os.execve(sys.executable, sys.orig_argv, os.environ | settings)
    client = Client()
    client.version(model)
    listener, url = listen(host, port)
    token, token_file = os.environ.get("STARLOOM_SERVE_TOKEN", "").strip(), None
    if not token:
        if not (token_file := home() / "serve.token").exists():
            write_private(token_file, secrets.token_urlsafe(32))
        token = token_file.read_text().strip()
    try:
        import uvicorn

        from starloom.serving.following import Follower
        from starloom.serving.http import create_app
    except ImportError as error:
        raise SpecError(f'Serving needs {error.name}. Install Starloom with its "serving" extra.') from None
    follower = Follower(
        client.release_of(model), Stores(Access.from_environment(), COMMAND_PATIENCE), err.print
    )
    gc.freeze()  # or each full collection would walk TensorFlow's million objects while requests wait
    show(
        {"url": url, "model": follower.predictor.release.model, "token_file": token_file and str(token_file)},
        as_json,
    )
    uvicorn.Server(
        uvicorn.Config(
            create_app(follower, token), log_level="warning", access_log=False, proxy_headers=False
        )
    ).run([listener])
