"""librdkafka's mock cluster as a process. It prints its address, then runs each line it reads."""

import ctypes
import json
import sys
from pathlib import Path

import confluent_kafka

_PRODUCER = 0


def main():
    [path] = Path(confluent_kafka.__file__).parents[1].glob("confluent_kafka.libs/librdkafka*")
    library = ctypes.CDLL(str(path))
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    client = ctypes.c_void_p(library.rd_kafka_new(_PRODUCER, None, None, 0))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(client, 1))
    print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)
    for line in sys.stdin:
        name, *given = json.loads(line)
        arguments = [each.encode() if isinstance(each, str) else ctypes.c_int64(each) for each in given]
        print(getattr(library, f"rd_kafka_mock_{name}")(cluster, *arguments), flush=True)


if __name__ == "__main__":
    main()
