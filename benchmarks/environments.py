"""The peers' own environments, made on first use."""

import subprocess
import sys
from pathlib import Path

from starloom.home import cache

#: The arguments of each `pip install`, in turn.
RECIPES = {
    "tfra": [
        "tensorflow==2.16.2 tf-keras==2.16.0 tensorflow-recommenders-addons==0.8.1",
        "setuptools<81 pyarrow==21.0.0",
    ],
    "torchrec": [
        "torch==2.13.0",
        # TorchRec asks for FBGEMM's CUDA build.
        "--no-deps torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0",
        "numpy tensordict torchmetrics==1.0.3 tqdm pyre-extensions iopath pyarrow",
    ],
}


def python_of(peer: str) -> Path:
    folder = cache() / "peers" / peer
    python, stamp = folder / "bin/python", folder / "recipe"
    if not stamp.exists() or stamp.read_text() != str(RECIPES[peer]):
        print(f"Installing {peer} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        for arguments in RECIPES[peer]:
            subprocess.run(
                [python, "-m", "pip", "install", "-q", *arguments.split()], stdout=sys.stderr, check=True
            )
        stamp.write_text(str(RECIPES[peer]))
    return python
