"""One response through our parser and through h11, for the property tests and the fuzzer."""

from typing import NamedTuple

import h11

from safefetch.http1.framing import BadMessage
from safefetch.http1.responses import ResponseParser

_FRAMING = (b"content-length", b"transfer-encoding")


class Reply(NamedTuple):
    status: int
    headers: list
    body: bytes
    is_clean: bool


def by_us(data, sizes=(), method=b"GET"):
    """None if the response is cut short."""
    parser, head, body, at = ResponseParser(), None, [], 0
    for size in [*sizes, len(data)]:
        parser.buffer += data[at : at + size]
        at += size
        while head is None or head.status < 200:
            if (head := parser.next_response(method)) is None:
                break
        if parser.in_body:
            body.append(parser.next_body())
    if head is None or not parser.may_end_here():
        return None
    return Reply(head.status, head.headers, b"".join(body), parser.is_clean)


def by_h11(data, method=b"GET"):
    """None if h11 refuses it."""
    client, body = h11.Connection(h11.CLIENT), b""
    client.send(h11.Request(method=method, target="/", headers=[("Host", "a")]))
    client.send(h11.EndOfMessage())
    client.receive_data(data)
    client.receive_data(b"")
    try:
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
    except h11.ProtocolError:
        return None
    return Reply(head.status_code, head.headers.raw_items(), body, not client.trailing_data[0])


def check_agreement(data, sizes, method):
    """Chunking changes nothing, and what h11 accepts is read alike. True if h11 accepted it."""
    ours, in_pieces = (_or_error(data, each, method) for each in ([], sizes))
    assert ours == in_pieces or (isinstance(ours, str) and isinstance(in_pieces, str))
    if (theirs := by_h11(data, method)) is None:
        return False
    if 300 <= theirs.status < 400 and len(_comparable(theirs.headers)[1]) > 1:
        assert "different locations" in ours
        return True
    assert (ours.status, ours.body) == (theirs.status, theirs.body)
    assert _comparable(ours.headers) == _comparable(theirs.headers)
    assert theirs.is_clean or not ours.is_clean
    return True


def _or_error(data, sizes, method):
    try:
        return by_us(data, sizes, method)
    except BadMessage as error:
        return str(error)


def _comparable(headers):
    """Each parser writes the framing its own way, and drops a repeated or empty Location."""
    ordinary = [h for h in headers if h[0].lower() not in (*_FRAMING, b"location")]
    return ordinary, {value for name, value in headers if name.lower() == b"location"} - {b""}
