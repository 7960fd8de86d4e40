"""Sending HTTP requests with little work of its own, since it shares the machine with what it measures."""

import asyncio
import re
import time
from collections.abc import Sequence
from itertools import cycle

TOKEN = "benchmark"
_HEAD = f"POST /v1/score HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n"


class Connection:
    async def open(self, port: int) -> "Connection":
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", port)
        return self

    async def post(self, body: bytes) -> bytes:
        self._writer.write(f"{_HEAD}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        answer = await self._reader.readuntil(b"\r\n\r\n")
        content = await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", answer)[1]))
        if not answer.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"A request failed: {content}")
        return content

    def close(self) -> None:
        self._writer.close()


async def saturate(
    port: int, bodies: Sequence[bytes], clients: int, seconds: float
) -> tuple[list[float], float]:
    """Each client sends its next request when the last is answered. Gives each wait, and the whole time."""
    waits, coming, began = [], cycle(bodies), time.perf_counter()

    async def client() -> None:
        connection = await Connection().open(port)
        while (sent := time.perf_counter()) < began + seconds:
            await connection.post(next(coming))
            waits.append(time.perf_counter() - sent)
        connection.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return waits, time.perf_counter() - began
