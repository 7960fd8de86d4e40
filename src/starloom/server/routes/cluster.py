"""The route that shows the cluster."""

from fastapi import APIRouter

from starloom.cluster import usage
from starloom.server import jobs
from starloom.server.catalog import Catalog
from starloom.server.routes.parameters import Who
from starloom.server.scheduling import Scheduler
from starloom.spec.api import ClusterView


def routes(catalog: Catalog, scheduler: Scheduler) -> APIRouter:
    router = APIRouter()

    @router.get("/cluster")
    def show_cluster(caller: Who) -> ClusterView:
        """For anyone who is in a space."""
        caller.enter(min(caller.roles, default=None), "viewer")
        with catalog.transaction() as session:
            cluster = scheduler.cluster(session, jobs.active(session))
        return usage.view(cluster, caller.roles)

    return router
