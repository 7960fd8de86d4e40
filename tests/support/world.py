"""A catalog and its controller, with a backend that the test plays and real manifests in a folder."""

from starloom.cluster.backend import Observation
from starloom.cluster.local import LocalBackend
from starloom.server import jobs, logs, snapshots, versions
from starloom.server.catalog import Catalog
from starloom.server.controller import Controller
from starloom.server.people import Caller
from starloom.server.scheduling import Policy, Scheduler
from starloom.server.tables import Quota
from starloom.spec.api import JobRequest, PublishRequest, TaskOwner, UserOwner
from starloom.spec.loading import load_spec
from starloom.spec.manifest import Manifest, Position, manifest_path
from starloom.spec.snapshot import File, Snapshot
from starloom.spec.work import Failure, Outcome, Progress, Result, Train
from starloom.storage.checkpoints import write_manifest
from starloom.storage.folder import FolderStore
from tests.support.samples import spec_for

ADMIN = Caller("admin", True, {"default": "owner"})
SNAPSHOT = Snapshot(files=[File(url="/a.csv", size=1, version="1")])


class Puppet:
    """An attempt that the test plays."""

    def __init__(self, assignment):
        self.assignment, self.written, self.outcome, self.asked_to_stop = assignment, [], None, False
        self.renewals, self.log = [], []

    def checkpoint(self, **position):
        path = manifest_path(self.assignment.attempt, len(self.written) + 1)
        # No two are alike, unless they are meant to be.
        position = Position(step=len(self.written), **{"offset": self.assignment.job, **position})
        base = self.assignment.base if self.assignment.work.kind == "train" else None
        manifest = Manifest(follows=base and base.identity, position=position, parts=[])
        self.written.append(write_manifest(FolderStore(0), f"{self.assignment.folder}/{path}", manifest))
        return self.written[-1]


class Puppets(LocalBackend):
    def __init__(self, folder):
        super().__init__(folder, slots=2, warm=False)
        self.puppets, self.latest = {}, {}

    def start(self, attempt, assignment, credentials):
        self.puppets[attempt.name] = self.latest[assignment.job] = Puppet(assignment)

    def observe(self, attempt, cursor):
        puppet = self.puppets[attempt.name]
        progress = Progress(phase="", checkpoints=len(puppet.written))
        return Observation(
            progress, puppet.outcome, puppet.log[cursor.get("line", 0) :], {"line": len(puppet.log)}
        )

    def stop(self, attempt):
        self.puppets[attempt.name].asked_to_stop = True

    def renew(self, attempt, credentials):
        self.puppets[attempt.name].renewals.append(credentials.links)


class World:
    def __init__(self, folder, catalog=None, backend=None, **policy):
        played = Puppets(folder / "attempts")
        self.catalog, self.puppets, self.latest = catalog or Catalog(folder), played.puppets, played.latest
        self.scheduler = Scheduler(backend or played, Policy(**policy))
        self.controller = Controller(self.catalog.leading(), self.scheduler)
        with self.catalog.transaction() as session:
            snapshots.add(session, "default", "admin", SNAPSHOT.files)

    def set_quota(self, kind, amount):
        with self.catalog.transaction() as session:
            session.merge(Quota(space="default", kind=kind, amount=amount))

    def log(self, job_id, cursor="0-0"):
        with self.catalog.transaction() as session:
            return logs.read(session, jobs.find(session, job_id), cursor)

    def submit(
        self, key, owner=None, deadline=None, data_end=None, samples=SNAPSHOT.id, interval=None, **sections
    ):
        work = Train(
            spec=load_spec(spec_for("x", **sections)).spec,
            samples=samples,
            data_end=data_end,
            interval=interval,
        )
        request = JobRequest(key=key, work=work, owner=owner or UserOwner(name="me"), deadline=deadline)
        with self.catalog.transaction() as session:
            job_id = self.scheduler.submit(session, self.catalog, ADMIN, "default", request).id
        return self.job(job_id).id

    def job(self, job_id):
        self.controller.tick()
        with self.catalog.transaction() as session:
            return jobs.view(session, ADMIN, jobs.find(session, job_id))

    def fail(self, job_id, cause):
        self.latest[job_id].outcome = Outcome(failure=Failure(cause=cause, message=cause))
        return self.job(job_id)

    def succeed(self, job_id, auc=0.7, **result):
        puppet = self.latest[job_id]
        puppet.outcome = Outcome(
            result=Result(checkpoint=puppet.checkpoint(), **{"metrics": {"auc": auc}, **result})
        )
        return self.job(job_id)

    def publish(self, reference):
        with self.catalog.transaction() as session:
            return versions.publish(
                session, versions.find(session, "default", reference), PublishRequest(gate={"auc": ">= 0.6"})
            )

    def resolve(self, reference):
        with self.catalog.transaction() as session:
            return versions.find(session, "default", reference).label


def task(try_number=1, max_tries=3, run="r"):
    return TaskOwner(
        airflow="http://a", dag_id="d", run_id=run, task_id="t", try_number=try_number, max_tries=max_tries
    )
