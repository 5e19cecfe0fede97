"""The response parser, beside h11 and on the sloppy replies that browsers read."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.http1.framing import BadMessage, TooMuchFraming
from safefetch.rules.budget import MAX_FRAMING_BYTES
from tests.support.parsers import by_h11, by_us, check_agreement

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
CHUNKS = b"\r\n2\r\nhi\r\n0\r\n\r\n"
SIZED = b"Content-Length: 2\r\n\r\nhi"
LENGTH = (b"Content-Length", b"2")
AS_CHUNKS = (b"Transfer-Encoding", b"chunked")

cuts = st.lists(st.integers(1, 30), max_size=30)
names = st.sampled_from([b"X-A", b"set-cookie", b"Connection", b"LOCATION", b"x!#$%&'*+.^_`|~"])
values = (
    st.sampled_from([b"", b"close", b"a  b", b"\x01\x7f\xff", b"a\r\n\tb", b"a:b"]) | st.binary()
)
blanks = st.sampled_from([b"", b" ", b" \t "])
extensions = st.sampled_from([b"", b" ", b";a=b", b';a="\xff"'])


@st.composite
def responses(draw):
    end = draw(st.sampled_from([b"\r\n", b"\r\n", b"\n"]))
    status = draw(
        st.sampled_from([b"200 OK", b"200", b"200 ", b"204 x", b"304", b"302", b"999 \xe9"])
    )
    lines = [b"HTTP/%b %b" % (draw(st.sampled_from([b"1.1", b"1.1", b"1.0", b"2.0"])), status)]
    for name, value in draw(st.lists(st.tuples(names, values), max_size=5)):
        lines.append(name + b":" + draw(blanks) + value + draw(blanks))
    pieces = draw(st.lists(st.binary(min_size=1, max_size=40), max_size=5))
    body, framing = b"".join(pieces), draw(st.sampled_from(["length", "chunks", "close"]))
    if framing == "length":
        lines += [b"content-LENGTH: %03d" % len(body)] * draw(st.integers(1, 2))
    elif framing == "chunks":
        lines.append(b"Transfer-Encoding: Chunked")
        size = draw(st.sampled_from([b"%x", b"%X", b"%012x"]))
        body = b"".join(size % len(p) + draw(extensions) + b"\r\n%b\r\n" % p for p in pieces)
        body += draw(st.sampled_from([b"0\r\n\r\n", b"00;a\r\nX: 1\r\n\r\n"]))
    interim = draw(st.sampled_from([b"", b"HTTP/1.1 103 Hints\r\nLink: a\r\n\r\n"]))
    return interim + end.join([*lines, b"", body])


@settings(max_examples=1500)
@given(responses(), cuts, st.sampled_from([b"GET", b"HEAD"]))
def test_it_reads_what_h11_reads_under_any_chunking(data, sizes, method):
    check_agreement(data, sizes, method)


@settings(max_examples=1500)
@given(responses(), cuts, st.lists(st.tuples(st.integers(0), st.binary(max_size=2)), max_size=3))
def test_damage_never_makes_them_differ(data, sizes, edits):
    for position, replacement in edits:
        data = data[: position % len(data)] + replacement + data[position % len(data) + 1 :]
    check_agreement(data, sizes, b"GET")


@pytest.mark.parametrize(
    ("data", "headers"),
    [
        (OK + b"X-A : 1\r\n" + SIZED, [(b"X-A", b"1"), LENGTH]),
        (OK + b"a/b: 1\r\nX[a]: 1\r\nnosniff\r\n: 1\r\n\xff: 1\r\n" + SIZED, [LENGTH]),
        (OK + b"bad name: 1\r\n Content-Length: 9\r\n" + SIZED, [LENGTH]),
        (OK + b" Content-Length: 9\r\n" + SIZED, [LENGTH]),
        (OK + b"X-A: 1\rContent-Length: 9\r\n" + SIZED, [(b"X-A", b"1 Content-Length: 9"), LENGTH]),
        (OK + b"X-A: 1\r\n\t 2\r\n" + SIZED, [(b"X-A", b"1 2"), LENGTH]),
        (b"\r\nhttp/1.1  200\tOK\r\n" + SIZED, [LENGTH]),
        (b"HTTP/2 200\r\n" + SIZED, [LENGTH]),
        ((OK + SIZED).replace(b"\r", b""), [LENGTH]),
        (OK + b"Content-Length: 2, 02\r\n" + SIZED, [LENGTH]),
        (OK + b"Transfer-Encoding: identity\r\n" + SIZED, [LENGTH]),
        (OK + CHUNKED + CHUNKED + CHUNKS, [AS_CHUNKS]),
        (OK + b"Transfer-Encoding: chunked, chunked\r\n" + CHUNKS, [AS_CHUNKS]),
        (OK + b"Content-Length: 1\r\n" + CHUNKED + CHUNKS, [AS_CHUNKS]),
        (OK + CHUNKED + b"\r\n 2\nhi\n0\n\n", [AS_CHUNKS]),
        (b"HTTP/1.1 302\r\n" + b"Location: /\r\n" * 2 + SIZED, [LENGTH, (b"Location", b"/")]),
    ],
)
@pytest.mark.parametrize("sizes", [[], [1] * 200])
def test_a_mended_reply_is_read_and_ends_its_connection(data, headers, sizes):
    reply = by_us(data, sizes)
    assert (reply.headers, reply.body, reply.is_clean) == (headers, b"hi", False)
    lines = b"".join(b"%b: %b\r\n" % header for header in reply.headers)
    assert by_h11(OK + lines + (CHUNKS if AS_CHUNKS in headers else b"\r\nhi")).body == b"hi"


@pytest.mark.parametrize(
    ("data", "is_clean"),
    [
        (OK + SIZED, True),
        (OK + CHUNKED + CHUNKS, True),
        (OK + b"X: a" + b" " * 9000 + b"b\r\n" + SIZED, True),
        (b"HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\n" + SIZED, True),
        (b"HTTP/1.0 200 OK\r\n" + SIZED, False),
        (OK + b"Connection: a\r\nConnection: Close\r\n" + SIZED, False),
        (OK + SIZED + b"\n", False),
        (OK + b"\r\nhi", False),
        (b"HTTP/1.1 204 None\r\nContent-Length: 2\r\n\r\n", False),
    ],
)
def test_when_a_connection_may_go_on(data, is_clean):
    assert by_us(data).is_clean == is_clean


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (OK + b"Content-Length: 3\r\n" + SIZED, "several different"),
        (OK + b"Content-Length : 3\r\n" + SIZED, "several different"),
        (OK + b"Content-Length: -2\r\n" + SIZED, "several different"),
        (b"HTTP/1.1 301\r\nLocation: /a\r\nlocation: /b\r\n" + SIZED, "different locations"),
        (OK + b"Transfer-Encoding: gzip, chunked\r\n" + CHUNKS, "compression"),
        (OK + CHUNKED + b"\r\n1\r\nhi\r\n0\r\n\r\n", "malformed"),
        (OK + CHUNKED + b"\r\n-2\r\nhi\r\n0\r\n\r\n", "malformed"),
        (OK + b"X: \0\r\n" + SIZED, "NUL"),
        (b"HTTP/1.1 2000 OK\r\n" + SIZED, "status line"),
        (b"<html>", "not HTTP"),
        (b"\r\n" * 20, "not HTTP"),
        (b"\0\0\x06\x04\0\0\0\0\0\0\x03\0\0\0\x64", "only HTTP/2"),
    ],
)
def test_what_would_need_a_guess_is_an_error(data, words):
    with pytest.raises(BadMessage, match=words):
        by_us(data)


@pytest.mark.parametrize("size", [4096, 1 << 20])
def test_framing_is_bounded_but_a_long_stream_is_not(size):
    def padded(total):
        return OK + b"X:" + b"a" * (total - len(OK + b"X:\r\n" + SIZED) + 2) + b"\r\n" + SIZED

    sizes = [size] * 999
    assert by_us(padded(MAX_FRAMING_BYTES), sizes).body == b"hi"
    stream = OK + CHUNKED + b"\r\n" + b"1\r\nx\r\n1;ext\r\ny\r\n" * 40_000 + b"0\r\n\r\n"
    assert by_us(stream, sizes).body == b"xy" * 40_000
    for data in (
        padded(MAX_FRAMING_BYTES + 1),
        b"HTTP/1.1 100 Go\r\n\r\n" * 20_000,
        OK + CHUNKED + b"\r\n" + b"1;%b\r\nx\r\n" % (b"e" * 1000) * 300,
        OK + CHUNKED + b"\r\n1;" + b"e" * 300_000,
        OK + CHUNKED + b"\r\n0\r\n" + b"A: 1\r\n" * 50_000,
    ):
        with pytest.raises(TooMuchFraming):
            by_us(data, sizes)


def test_the_oracle_is_not_idle():
    assert check_agreement(OK + SIZED, [], b"GET")
    assert not check_agreement(b"nonsense\r\n\r\n", [], b"GET")
