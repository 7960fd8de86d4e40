"""The online flows: `python -m benchmarks.online`."""

import argparse
import json

from benchmarks import backfill, serving, streaming, warm_start

PARTS = {
    "backfill": backfill.measure,
    "warm": warm_start.measure,
    "stream": streaming.measure_speed,
    "freshness": serving.measure_freshness,
    "stall": streaming.measure_stall,
    "serve": serving.measure_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    figures: dict[str, float] = {}
    for part in parser.parse_args().only:
        figures |= PARTS[part]()
        print(flush=True)
    print(json.dumps({name: round(figure, 4) for name, figure in figures.items()}))


if __name__ == "__main__":
    main()
