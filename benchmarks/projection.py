"""A cost model of the allreduces, checked on measured runs, and what it projects for 1,024 GPUs."""

import numpy as np

from starloom.spec.supervised import Algorithm
from starloom.training.grid import Grid
from starloom.training.tuning import Timings

MODELLED: tuple[Algorithm, ...] = ("ring", "hierarchical", "torus2d", "torus3d")

#: Seconds for a collective, a hop, a byte within a pod and a byte between pods. These are assumptions:
#: Horovod's cycle, RDMA, NVLink at 200 GB/s, and one link of 100 Gbit/s for each node of 8 GPUs.
GPU_PRICES = np.array([1e-3, 1e-5, 1 / 200e9, 8 / 100e9])
#: ResNet-50's gradient in fp16, and a step of 64 images in bfloat16, timed with PyTorch on one H100.
GRADIENT_BYTES, STEP_SECONDS = 2 * 25_557_032, 0.0188


def amounts(algorithm: Algorithm, pods: int, local_size: int, size: float) -> np.ndarray:
    """Of each thing with a price. A ring of n takes 2(n - 1) hops, and moves 2(n - 1) / n of the bytes."""

    def moved(members: int) -> float:
        return 2 * (members - 1) / members * size

    shape = Grid(pods * local_size, local_size).shape(algorithm)
    hops = sum(2 * (length - 1) for length in shape)
    if len(shape) == 1:
        return np.array([1, hops, *([0, moved(shape[0])] if pods > 1 else [moved(shape[0]), 0])])
    return np.array(
        [2 * len(shape) - 1, hops, moved(local_size) + size * (algorithm == "hierarchical"), moved(pods)]
    )


def check_and_project(measured: dict[tuple[int, int], Timings]) -> dict[str, float]:
    """The prices of this machine are fitted to all teams but the last, and must predict that one."""

    def relative(team: tuple[int, int]) -> list[np.ndarray]:
        found = measured[team]
        names = [name for name in MODELLED if name in found.seconds]
        return [amounts(name, *team, size) / found.cost(name, size) for name in names for size in found.sizes]

    *fitted, held_out = measured
    rows = np.array([row for team in fitted for row in relative(team)])
    prices = np.linalg.lstsq(rows, np.ones(len(rows)))[0]
    errors = abs(np.array(relative(held_out)) @ prices - 1)
    is_large = np.resize(np.array(measured[held_out].sizes) >= 10**7, len(errors))
    print(f"Fitted prices: {prices}")
    print(f"Errors on {held_out}: median {np.median(errors):.0%}, worst {errors.max():.0%}")
    print(f"From 10 MB on: median {np.median(errors[is_large]):.0%}, worst {errors[is_large].max():.0%}")
    print("Projected share of one GPU's speed, with no overlap:", *MODELLED)
    for gpus in (8, 64, 256, 1024):
        seconds = (amounts(name, gpus // 8, 8, GRADIENT_BYTES) @ GPU_PRICES for name in MODELLED)
        print(f"{gpus:5}", *(f"{STEP_SECONDS / (STEP_SECONDS + each):.2f}" for each in seconds))
    return {"cost_model_median_error": float(np.median(errors))}
