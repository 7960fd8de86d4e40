"""The stores' contract, against MinIO."""

import pytest

from starloom.errors import StarloomError
from starloom.storage.stores import Stores
from tests.test_stores import *  # noqa: F403


def test_a_wrong_key_is_named_and_not_retried(s3_server, bucket):
    access = s3_server.access.model_copy(update={"key_id": "nobody"})
    with pytest.raises(StarloomError, match="S3 answered InvalidAccessKeyId"):
        Stores(access).at(bucket).read(f"{bucket}/a")
