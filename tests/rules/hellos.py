"""TLS ClientHellos, real and made up."""

import contextlib
import ssl


def client_hello(name):
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def sized(width, data):
    return len(data).to_bytes(width) + data


def records(message, size=16384):
    pieces = [message[at : at + size] for at in range(0, len(message), size)]
    return b"".join(b"\x16\x03\x01" + sized(2, piece) for piece in pieces)


def names(*hosts):
    return b"\0\0" + sized(2, sized(2, b"".join(b"\0" + sized(2, host) for host in hosts)))


def hello_with(extensions, after=b"", suites=1):
    body = bytes(34) + sized(1, b"") + sized(2, b"\x13\x01" * suites) + sized(1, b"\x01\0")
    body += b"" if extensions is None else sized(2, extensions)
    return records(b"\x01" + sized(3, body) + after)
