"""One supervised worker: its speed against `model.fit`, and its memory with recomputation."""

import json
from itertools import product
from statistics import median

from benchmarks import fashion, ours
from benchmarks.feed import last_line

BATCH, STEPS, ROUNDS = 128, 256, 3
EPOCHS = {"conv": 2, "small": 10}


def measure_speed() -> dict[str, float]:
    ratios = {}
    for model, epochs in EPOCHS.items():
        spec = fashion.spec_of(model, BATCH * STEPS, training={"batch_size": BATCH, "epochs": epochs})

        def fit(xla: bool, steps: int, spec=spec) -> list[float]:
            return json.loads(
                last_line(*fashion.peer("keras_fit.py", spec, xla=xla, steps_per_execution=steps))
            )

        tried = {settings: fit(*settings)[0] for settings in product((False, True), (1, 64))}
        best, runs = max(tried, key=tried.__getitem__), []
        for _ in range(ROUNDS):
            result = ours.train(spec)
            runs.append((result.samples_per_second, result.metrics["accuracy"], *fit(*best)))
        speed, accuracy, their_speed, their_accuracy = map(median, zip(*runs, strict=True))
        for (xla, steps), rate in tried.items():
            print(f"{model}: fit with jit_compile={xla}, steps_per_execution={steps}: {rate:,.0f}")
        print(f"{model}: Starloom {speed:,.0f} a second, accuracy {accuracy:.4f}")
        print(f"{model}: fit      {their_speed:,.0f} a second, accuracy {their_accuracy:.4f}")
        ratios[f"vs_keras_fit_{model}"] = speed / their_speed
    return {"vs_keras_fit": min(ratios.values())} | ratios


def measure_memory() -> dict[str, float]:
    peaks = []
    for recompute in (False, True):
        spec = fashion.spec_of("deep", 65_536, training={"batch_size": 32_768, "recompute": recompute})
        peaks.append(ours.peak_bytes(spec))
        print(f"recompute {recompute}: a peak of {peaks[-1] / 2**20:,.0f} MiB")
    return {"recompute_memory": peaks[1] / peaks[0]}
