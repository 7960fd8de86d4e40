"""Generated clicks on news articles, for the demo and the example DAGs."""

import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

_USERS, _ARTICLES, _TOPICS = 5000, 2000, 20


def write_clicks(folder: str, train_rows: int = 300_000, validation_rows: int = 30_000) -> None:
    """Write `train.parquet` and `validation.parquet`, unless they are there: a job may be reading them."""
    root = Path(folder)
    root.mkdir(parents=True, exist_ok=True)
    clicks = _generate(np.random.default_rng(zlib.crc32(root.name.encode())), train_rows + validation_rows)
    with FileLock(root / ".lock"):  # two runs may want the same day at once
        for name, rows in (("train", clicks[:train_rows]), ("validation", clicks[train_rows:])):
            if not (path := root / f"{name}.parquet").exists():
                pq.write_table(rows, partial := root / f".{path.name}", row_group_size=50_000)
                partial.replace(path)


def _generate(random: np.random.Generator, rows: int) -> pa.Table:
    """Users like some topics, some articles are better than others, and fresh ones do best."""
    world = np.random.default_rng(0)
    taste, keenness = world.normal(0, 0.7, (_USERS, _TOPICS)), world.normal(0, 0.8, _USERS)
    topics, quality = world.integers(_TOPICS, size=(_ARTICLES, 2)), world.normal(0, 0.8, _ARTICLES)
    ages = np.where(world.random(_USERS) < 0.2, np.nan, world.integers(16, 80, _USERS))

    user, article = ((random.random(rows) ** 2 * count).astype(int) for count in (_USERS, _ARTICLES))
    hours = random.lognormal(2, 1.5, rows)
    liking = taste[user[:, None], topics[article]].mean(axis=1)
    logit = -0.6 + keenness[user] + quality[article] + liking - 0.3 * np.log(hours)
    return pa.table(
        {
            "user_id": user,
            "article_id": np.char.add("a", article.astype(str)),
            "topics": pa.ListArray.from_arrays(np.arange(0, 2 * rows + 1, 2), topics[article].ravel()),
            "age": pa.array(ages[user], from_pandas=True),
            "article_hours": hours,
            "click": random.random(rows) < 1 / (1 + np.exp(-logit)),
        }
    )
