"""The catalog in PostgreSQL: the same rules as in SQLite, and one controller among several servers."""

import pytest
from cryptography.fernet import Fernet
from sqlalchemy.exc import OperationalError

from starloom.errors import SpecError, StarloomError, UnavailableError
from starloom.server.catalog import Catalog
from starloom.server.databases import StandbyError
from starloom.server.tables import Space, StoreRow
from tests.support.processes import eventually
from tests.support.world import World
from tests.test_api import *  # noqa: F403
from tests.test_controller import *  # noqa: F403
from tests.test_lineage import *  # noqa: F403
from tests.testbed.postgres import Postgres
from tests.testbed.server import SECRET

# It makes its own catalogs.
del test_whatever_the_order_of_runs_and_reruns_each_hour_is_learnt_once_in_turn  # noqa: F821

KEY = Fernet.generate_key().decode()


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def url(postgres):
    yield postgres.make_database()
    postgres.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname LIKE 't%'")


@pytest.fixture
def world(url, tmp_path, monkeypatch):
    monkeypatch.setenv("STARLOOM_HOME", str(tmp_path))
    with (catalog := Catalog(tmp_path, url, KEY)).transaction() as session:
        session.get(Space, "default").store = StoreRow(location=str(tmp_path / "shared"))
    return World(tmp_path, catalog)


def test_a_catalog_from_a_newer_starloom_is_refused(world, url, tmp_path):
    with world.catalog.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(StarloomError, match="A newer Starloom"):
        Catalog(tmp_path, url, KEY)


def leads(catalog):
    try:
        with catalog.transaction() as session:
            return bool(session.get(Space, "default"))
    except StandbyError:
        return False


def test_one_server_leads_and_one_that_has_lost_the_lead_commits_nothing(postgres, url, tmp_path):
    first, second = (Catalog(tmp_path, url, KEY).leading() for _ in range(2))
    assert [leads(each) for each in (first, second, first, second)] == [True, False] * 2

    def lose_the_lead_while_writing():
        with first.transaction() as session:
            session.add(StoreRow(location="/written-late"))
            session.flush()
            postgres.execute("SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'")
            eventually(lambda: leads(second), 10)

    with pytest.raises(OperationalError):
        lose_the_lead_while_writing()
    assert not leads(first)
    with second.transaction() as session:
        assert session.query(StoreRow).count() == 1

    postgres.restart()
    assert [leads(first), leads(second)] == [True, False]


def test_a_wrong_setting_is_named_without_its_secret(url, tmp_path):
    for arguments, kind, words in [
        ((url, None), SpecError, "needs STARLOOM_CATALOG_KEY"),
        ((url, SECRET), SpecError, "not 32 bytes"),
        ((url.replace("postgresql", "mysql"), KEY), SpecError, "must look like"),
        ((url.replace("starloom:", "nobody:"), KEY), UnavailableError, "password authentication failed"),
    ]:
        with pytest.raises(kind, match=words) as raised:
            Catalog(tmp_path, *arguments)
        assert SECRET not in str(raised.value)
