"""Accuracy at a batch of 8,192 against that at 128, after the same epochs. Nothing here is timed."""

import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from benchmarks import fashion, ours

SEEDS = (0, 1, 2)
COMMON = {"epochs": 40, "optimizer": "adam", "learning_rate": 0.006, "schedule": "linear"}
LARGE = {"batch_size": 8192, "micro_batch_size": 512}
RECIPES = {
    "batch 128": {"batch_size": 128},
    "batch 8,192": LARGE | {"scaling": "sqrt", "base_batch_size": 128, "warmup": 0.4},
    "batch 8,192, untreated": LARGE,
}


def accuracy(recipe: str, seed: int) -> float:
    training = COMMON | RECIPES[recipe] | {"seed": seed}
    spec = fashion.spec_of("conv", training=training, resources={"threads": 1})
    print(f"{recipe}, seed {seed}: {(found := ours.train(spec).metrics['accuracy']):.4f}", file=sys.stderr)
    return found


def measure() -> dict[str, float]:
    with ThreadPoolExecutor(2) as pool:
        runs = {recipe: [pool.submit(accuracy, recipe, seed) for seed in SEEDS] for recipe in RECIPES}
    found = {recipe: [run.result() for run in each] for recipe, each in runs.items()}
    for recipe, values in found.items():
        print(f"{recipe:24}{mean(values):.4f}  {'  '.join(f'{value:.4f}' for value in values)}")
    small, treated, untreated = map(mean, found.values())
    return {"large_batch_accuracy_drop": small - treated, "untreated_accuracy_drop": small - untreated}
