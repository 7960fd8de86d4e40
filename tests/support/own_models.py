"""Source for users' own models that misbehave on request, to be saved beside a spec."""

SOURCE = '''
import os
import time

from starloom.feed.models import deepfm


def waiting(inputs, until, rank="0"):
    """Holds its job for as long as a test likes, without using the processor."""
    print("waiting for", until)
    while os.environ.get("HOROVOD_RANK", "0") == rank and not os.path.exists(until):
        time.sleep(0.1)
    return deepfm(inputs)


def raising(inputs):
    if os.environ.get("HOROVOD_RANK") == "1":
        raise RuntimeError("the model's own fault")
    return deepfm(inputs)


def dying(inputs):
    os.kill(os.getpid(), 9)


def talkative(inputs, words):
    print(words[::-1], dict(os.environ))
    return deepfm(inputs)
'''


def save(folder):
    (folder / "own_models.py").write_text(SOURCE)


def model(function, **options):
    return {"kind": f"own_models:{function}", "options": options}
