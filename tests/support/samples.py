"""Small generated samples, and specs for them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from tests.support import own_models

FEATURES = {
    "categorical": ["user", "item"],
    "multi_valued": ["tags"],
    "sequence": [{"name": "history", "table": "item", "max_length": 4}],
    "numeric": ["price"],
}


def clicks(rows, seed=0, users=60, items=40):
    """Clicks follow the user, the item and the price. Some of every feature are missing."""
    random, world = np.random.default_rng(seed), np.random.default_rng(1)
    user, item = random.integers(users, size=rows), random.integers(items, size=rows)
    price = random.lognormal(3, 2, rows)
    logit = (
        1.5 * world.normal(size=users)[user]
        + 1.5 * world.normal(size=items)[item]
        - 0.4 * (np.log(price) - 3)
    )

    def lists(high, longest):
        return [random.integers(high, size=n).tolist() for n in random.integers(longest + 1, size=rows)]

    return pa.table(
        {
            "row": np.arange(rows),
            "user": pa.array(np.char.add("u", user.astype(str)), mask=random.random(rows) < 0.03),
            "item": item,
            "tags": pa.array(lists(9, 3), pa.list_(pa.int64())),
            "history": pa.array(lists(items, 6), pa.list_(pa.int64())),
            "price": pa.array(price, mask=random.random(rows) < 0.1),
            "weight": random.uniform(0.5, 2, rows),
            "seconds": logit + random.normal(0, 0.1, rows),
            "click": (random.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8),
        }
    )


def write_parts(folder, table, sizes=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for part, size in enumerate(sizes or [len(table)]):
        pq.write_table(table.slice(start, size), folder / f"part-{part}.parquet", **options)
        start += size
    assert start == len(table)
    return str(folder)


def spec_for(train, validation=None, **sections):
    """A small spec. Each keyword is merged into the section of its name; `features` replaces it."""
    base = {
        "data": {"train": train, "validation": validation, "label": "click"},
        "model": {"embedding_dim": 4, "hidden": [16, 8]},
        "training": {"batch_size": 64},
    }
    merged = {name: section | sections.pop(name, {}) for name, section in base.items()}
    return {"name": "clicks", "features": FEATURES} | merged | sections


def write_spec(folder, *arguments, **sections):
    own_models.save(folder)
    (path := folder / "spec.yaml").write_text(yaml.safe_dump(spec_for(*arguments, **sections)))
    return path
