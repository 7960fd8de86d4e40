"""Schemathesis against the API's own description. No job runs, and no address that it makes up is opened."""

import random
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from starloom.client import Client
from starloom.server import scalars
from starloom.spec.events import Point
from tests import test_lineage as lineage
from tests.support.processes import free_port
from tests.support.served import TOKEN, served
from tests.support.world import SNAPSHOT

HEADERS = {"Authorization": f"Bearer {TOKEN}"}
#: Made-up names find nothing, so most requests get these.
REAL = {"job_id": 1, "name": "clicks", "reference": "clicks@1", "user": "clicks", "snapshot_id": SNAPSHOT.id}


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
def test_no_request_is_a_server_error_and_every_answer_is_as_described(world, tmp_path_factory, mode):
    lineage.train(world, 0, 1)
    with world.catalog.transaction() as session:
        scalars.append(session, 1, 1, {"clicks": [Point(1, 1.0, None)]})
    folder, chance, statuses = tmp_path_factory.mktemp("stores"), random.Random(0), Counter()
    (folder / "a.bin").write_text("a")
    places = {
        "/v1/airflow": f"http://127.0.0.1:{free_port()}",
        "/v1/store": f"{folder}/a",
        "/v1/drive/store": f"{folder}/b",
    }
    with served(world) as url:
        client = Client(url, TOKEN)
        client.users.add("clicks")
        client.create_space("clicks")
        client.datasets.upload("clicks", [str(folder / "a.bin")])
        operations = [
            found.ok()
            for found in schemathesis.openapi.from_url(
                f"{url}/v1/openapi.json", headers=HEADERS
            ).get_all_operations()
        ]
        for operation in operations:

            @settings(max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
            @given(st.data())
            def call(operation, data):
                takes_nothing = not (operation.path_parameters or operation.query or operation.body)
                case = data.draw(
                    operation.as_strategy(
                        generation_mode=schemathesis.GenerationMode.POSITIVE if takes_nothing else mode
                    )
                )
                if chance.random() < 0.8:
                    case.path_parameters.update({k: v for k, v in REAL.items() if k in case.path_parameters})
                    case.query = {
                        k: REAL.get(k, v)
                        for k, v in (case.query or {}).items()
                        if k not in ("space", "cursor")
                    }
                if operation.path in places and isinstance(case.body, dict):
                    case.body["url"] = places[operation.path]
                checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
                answer = case.call(headers=HEADERS)
                case.validate_response(answer, checks=checks)
                statuses[answer.status_code] += 1

            call(operation)
    assert len(operations) > 60
    assert min(statuses[200], statuses[422]) > 50, statuses
