"""The command line of a benchmark that has parts."""

import argparse
import json
from collections.abc import Callable, Mapping


def run(description: str | None, parts: Mapping[str, Callable[[], dict[str, float]]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    figures: dict[str, float] = {}
    for part in parser.parse_args().only:
        figures |= parts[part]()
        print(flush=True)
    print(json.dumps({name: round(figure, 4) for name, figure in figures.items()}))
