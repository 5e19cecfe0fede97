"""The request parser beside h11, with no sockets."""

import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.http1.framing import LAST_CHUNK, BadMessage, as_chunk
from safefetch.http1.requests import RequestParser

FIELDS = [
    b"A: 1", b"Content-Length: 3", b"content-length:03", b"Transfer-Encoding: chunked",
    b"Connection: content-length, a", b"Host: b", b"Expect: 100-continue", b"Upgrade: h2c",
]  # fmt: skip
BODIES = [b"", b"abc", b"3\r\nabc\r\n0\r\n\r\n", b"1;x=y\r\na\r\n2\r\nbc\r\n0\r\nT: 1\r\n\r\n"]
NOISE = [b"\r", b"\n", b"\r\n", b" ", b"\t", b"\0", b":", b",", b"0", b"\x0b", b"\x85", b"-", b""]


@st.composite
def streams(draw, first_line):
    """A few messages, damaged here and there."""
    data = b""
    for _ in range(draw(st.integers(1, 3))):
        fields = draw(st.lists(st.sampled_from(FIELDS), max_size=3))
        data += b"\r\n".join([first_line, *fields, b"", draw(st.sampled_from(BODIES))])
    for at in draw(st.lists(st.integers(0, len(data)), max_size=2)):
        data = data[:at] + draw(st.sampled_from(NOISE)) + data[at + draw(st.integers(0, 1)) :]
    return data


def messages(parser, next_head, data, step):
    """The whole messages that come before the first fault."""
    found, head, body = [], None, b""
    try:
        for at in range(0, len(data), step):
            parser.buffer += data[at : at + step]
            while head := head or next_head(parser):
                body += parser.next_body() if parser.in_body else b""
                if parser.in_body:
                    break
                found.append((head, body))
                head, body = None, b""
    except BadMessage:
        pass
    return found


def requests_in(data, step):
    return messages(RequestParser(1000), RequestParser.next_request, data, step)


@settings(max_examples=500)
@given(streams(b"POST http://a/ HTTP/1.1"), st.integers(1, 30))
def test_a_server_reads_exactly_the_request_that_was_judged(data, step):
    found = requests_in(data, len(data))
    assert requests_in(data, step) == found
    for request, body in found:
        framed = body if request.fields.length is not None else as_chunk(body) + LAST_CHUNK
        server = h11.Connection(h11.SERVER)
        server.receive_data(
            b"PUT / HTTP/1.1\r\nHost: a%b\r\n\r\n%b" % (request.fields.lines, framed)
        )
        _, *pieces = iter(server.next_event, h11.EndOfMessage())
        assert b"".join(piece.data for piece in pieces) == body
        assert server.trailing_data[0] == b""


def test_trailers_are_bounded():
    parser = RequestParser(1000)
    parser.buffer = b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n" + b"A: 1\r\n" * 200
    parser.next_request()
    with pytest.raises(BadMessage, match="larger than 1000"):
        parser.next_body()
