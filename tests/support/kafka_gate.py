"""TLS and SASL/PLAIN in front of the mock cluster, which has neither."""

import datetime
import ipaddress
import socket
import socketserver
import ssl
import struct
import threading
from contextlib import contextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

USER, PASSWORD = "trainer", "kafka-password-91d3"

_HANDSHAKE, _VERSIONS, _AUTHENTICATE = 17, 18, 36
_UNSUPPORTED_VERSION, _AUTHENTICATION_FAILED = 35, 58


def _certify(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=127.0.0.1")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + datetime.timedelta(days=1))
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    path.write_bytes(
        builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def _receive(stream):
    return stream.read(struct.unpack(">i", stream.read(4))[0])


def _send(stream, frame):
    stream.write(struct.pack(">i", len(frame)) + frame)
    stream.flush()


def _serve(client, broker):
    is_known = False
    while True:
        request = _receive(client)
        (kind, version), number = struct.unpack(">hh", request[:4]), request[4:8]
        if kind == _HANDSHAKE:
            answer = number + struct.pack(">hih", 0, 1, 5) + b"PLAIN"
        elif kind == _AUTHENTICATE:
            is_known = request.endswith(f"\0{USER}\0{PASSWORD}".encode())
            answer = number + struct.pack(">hhi", 0 if is_known else _AUTHENTICATION_FAILED, -1, 0)
        elif kind == _VERSIONS and version:
            answer = number + struct.pack(">hihhh", _UNSUPPORTED_VERSION, 1, _VERSIONS, 0, 0)
        elif kind == _VERSIONS or is_known:
            _send(broker, request)
            answer = _receive(broker)
        else:
            return
        if kind == _VERSIONS and not version:
            count = struct.unpack(">i", answer[6:10])[0]
            answer = (
                answer[:6]
                + struct.pack(">i6h", count + 2, _HANDSHAKE, 0, 1, _AUTHENTICATE, 0, 0)
                + answer[10:]
            )
        _send(client, answer)


@contextmanager
def guarded(cluster, folder):
    """Gives the settings for reaching the cluster, which from now on names this as its broker."""
    _certify(certificate := folder / "broker.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    host, port = cluster.settings["bootstrap.servers"].split(":")

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError, struct.error),
                context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection((host, port)) as broker,
            ):
                _serve(client.makefile("rwb"), broker.makefile("rwb"))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster.advertise(server.server_address[1])
        yield {
            "bootstrap.servers": f"127.0.0.1:{server.server_address[1]}",
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": USER,
            "sasl.password": PASSWORD,
            "ssl.ca.location": str(certificate),
        }
        server.shutdown()
