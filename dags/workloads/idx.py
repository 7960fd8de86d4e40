"""Reading Fashion-MNIST's files."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np


def read_fashion(images: Path, labels: Path) -> tuple[Any, Any]:
    def read(path: Path, header_bytes: int) -> Any:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    return read(images, 16).reshape(-1, 28, 28, 1), read(labels, 8)
