"""The process that makes MinIO behave like Tencent COS. Arguments: its port, MinIO's endpoint, the lag."""

import shutil
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.testbed import cos, cos_listings, cos_rules

FRAMING_HEADERS = {"connection", "content-length", "transfer-encoding"}


class Proxy(ThreadingHTTPServer):
    # The default of 5 makes a burst of parallel downloads wait a second for TCP to try again.
    request_queue_size = 256

    def __init__(self, port, minio_endpoint, lag):
        self.minio_address = urlsplit(minio_endpoint).netloc
        self.minio = cos.minio_client(minio_endpoint)
        self.lag = lag
        super().__init__(("127.0.0.1", port), Handler)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Clients hang up in the middle of downloads, and are killed in the middle of uploads.
        with suppress(ConnectionError):
            super().handle()

    def relay(self):
        path, _, query = self.path.partition("?")
        # A refused body is read too, or it would be taken for the connection's next request.
        body = self._read_body()
        refusal = cos_rules.refusal_of(
            self.command, path, parse_qs(query, keep_blank_values=True), self.headers
        )
        if refusal:
            self._send_whole(refusal.status, [("Content-Type", "application/xml")], refusal.xml())
            return
        with closing(HTTPConnection(self.server.minio_address)) as minio:
            response = self._forward(minio, body)
            if self.command == "GET" and path == "/" and response.status == 200:
                bucket = cos_rules.bucket_of(self.headers)
                listing = cos_listings.delayed(response.read(), bucket, self.server.lag, self.server.minio)
                self._send_whole(response.status, response.getheaders(), listing)
            elif (length := response.getheader("Content-Length")) is None:
                self._send_whole(response.status, response.getheaders(), response.read())
            else:
                self._send_head(response.status, response.getheaders(), length)
                shutil.copyfileobj(response, self.wfile)
                # If MinIO broke off, only hanging up tells the client that the rest is not coming.
                self.close_connection |= bool(response.length)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self._read(size))
            self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _read(self, size):
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionAbortedError
        return data

    def _forward(self, minio, body):
        """The signature covers the path and the headers, Host among them, so they go on as they came."""
        minio.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() not in FRAMING_HEADERS:
                minio.putheader(name, value)
        minio.putheader("Content-Length", len(body))
        minio.endheaders(body)
        return minio.getresponse()

    def _send_whole(self, status, headers, body):
        self._send_head(status, headers, len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    def _send_head(self, status, headers, length):
        self.log_request(status)
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in FRAMING_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()


if __name__ == "__main__":
    port, minio_endpoint, lag = sys.argv[1:]
    Proxy(int(port), minio_endpoint, float(lag)).serve_forever()
