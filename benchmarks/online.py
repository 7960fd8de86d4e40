"""The online flows: `python -m benchmarks.online`."""

from benchmarks import backfill, parts, serving, streaming, warm_start

PARTS = {
    "backfill": backfill.measure,
    "warm": warm_start.measure,
    "stream": streaming.measure_speed,
    "freshness": serving.measure_freshness,
    "stall": streaming.measure_stall,
    "serve": serving.measure_speed,
}


if __name__ == "__main__":
    parts.run(__doc__, PARTS)
