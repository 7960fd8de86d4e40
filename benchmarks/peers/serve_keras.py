"""An exported version as plain Keras behind FastAPI: `serve_keras.py SPEC EXPORT SAMPLES PORT`.

Starloom's code only puts the same layers and weights in place. Keras and NumPy do all the scoring.
"""

import gc
import json
import sys
from pathlib import Path

import keras
import numpy as np
import pyarrow.parquet as pq
import tensorflow as tf
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic_core import from_json, to_json

from starloom.feed.keys import keys_of, salt_of
from starloom.feed.network import build_model
from starloom.spec.job import Spec

spec, export = Spec.model_validate_json(sys.argv[1]), Path(sys.argv[2])
ids, dim = [feature.name for feature in spec.features.categorical], spec.model.embedding_dim
numbers = json.loads((export / "model.json").read_bytes())["numbers"]


def build():
    dense, samples = build_model(spec), pq.read_table(sys.argv[3])
    dense.set_weights([variable.numpy() for variable in tf.saved_model.load(export / "dense").variables])
    table = pq.read_table(export / f"table-{dim}.parquet")
    keys, vectors = (
        table["key"].to_numpy(),
        table["vector"].combine_chunks().flatten().to_numpy().reshape(-1, dim),
    )
    # One lookup for all columns, which is far quicker than one for each.
    known = {name: samples[name].unique() for name in ids}
    words = [f"{name}={word}" for name in ids for word in known[name].to_pylist()]
    rows = np.searchsorted(keys, np.concatenate([keys_of(known[name], salt_of(name)) for name in ids]))
    given = {
        "ids": keras.Input([len(ids)], dtype="string", name="ids"),
        "numbers": keras.Input([2 * len(numbers)], name="numbers"),
    }
    named = keras.layers.Lambda(
        lambda words: tf.constant([f"{name}=" for name in ids]) + words, output_shape=(len(ids),)
    )(given["ids"])
    embedding = keras.layers.Embedding(
        len(words) + 1, dim, weights=[np.vstack([np.zeros(dim), vectors[rows]])]
    )
    embedded = embedding(keras.layers.StringLookup(vocabulary=tf.constant(words))(named))
    return keras.Model(
        given, keras.ops.sigmoid(dense({f"ids_{dim}": embedded, "numbers": given["numbers"]})[0])
    )


model, app = build(), FastAPI()
signature = {
    "ids": tf.TensorSpec([None, len(ids)], tf.string),
    "numbers": tf.TensorSpec([None, 2 * len(numbers)]),
}
predict = tf.function(lambda given: model(given, training=False)).get_concrete_function(signature)
scales = [(np.array(each["knots"]), np.array(each["scores"])) for each in numbers]
lowest, highest = np.array([knots[[0, -1]] for knots, _ in scales]).T


@app.post("/v1/score")
async def score(request: Request):
    body = from_json(await request.body())
    rows = [body["context"] | candidate for candidate in body["candidates"]]
    raw = np.array([[row.get(each["column"]) for each in numbers] for row in rows], float)
    scaled = np.stack(
        [np.interp(column, *scale) for column, scale in zip(raw.T, scales, strict=True)], axis=1
    )
    beyond = raw - raw.clip(lowest, highest)
    scaled += np.copysign(np.log1p(np.log1p(np.abs(beyond) / (highest - lowest))), beyond)
    given = {
        "ids": tf.constant(np.array([[row.get(name, "") for name in ids] for row in rows], object)),
        "numbers": tf.constant(np.hstack([np.nan_to_num(scaled), np.isnan(raw)]), tf.float32),
    }
    return Response(to_json({"score": predict(given).numpy()[:, 0].tolist()}), media_type="application/json")


gc.freeze()
gc.set_threshold(50_000)
uvicorn.run(
    app, host="127.0.0.1", port=int(sys.argv[4]), log_level="warning", access_log=False, proxy_headers=False
)
