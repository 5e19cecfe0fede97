import h11
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.http1.framing import BadMessage
from safefetch.http1.writing import RequestWriter

HOST = (b"Host", b"a")
text = st.lists(st.sampled_from([*b"ab:/ \t\r\n\0\v\x85\xff"]), max_size=5).map(bytes)
word = st.just(b"a") | text


@settings(max_examples=1500)
@given(word, word, st.lists(st.tuples(word, text), max_size=2), st.lists(text), st.booleans())
def test_a_server_reads_exactly_what_was_meant(method, target, headers, pieces, is_chunked):
    body = b"".join(pieces)
    sized = (b"Content-Length", b"%d" % len(body))
    framing = (b"Transfer-Encoding", b"chunked") if is_chunked else sized
    try:
        writer = RequestWriter(method, target, [HOST, framing, *headers])
    except BadMessage:
        return
    server = h11.Connection(h11.SERVER)
    server.receive_data(writer.head + b"".join(map(writer.body, pieces)) + writer.end())
    request, received = server.next_event(), b""
    while isinstance(event := server.next_event(), h11.Data):
        received += event.data
    assert (request.method, request.target, received) == (method, target, body)
    assert request.headers.raw_items()[2:] == [(n, v.strip(b" \t")) for n, v in headers]
    assert (type(event), server.trailing_data[0]) == (h11.EndOfMessage, b"")


@pytest.mark.parametrize(
    ("headers", "body", "words"),
    [
        ([(b"Authorization", b"secret\r\nX: 1")], b"", "Authorization header holds a line break"),
        ([(b"Authorization: secret", b"1")], b"", "name"),
        ([(b"Content-Length", b"1"), (b"content-length", b"2")], b"a", "more than one length"),
        ([(b"Content-Length", b"1"), (b"Transfer-Encoding", b"chunked")], b"a", "more than one"),
        ([(b"Transfer-Encoding", b"gzip, chunked")], b"a", "only be 'chunked'"),
        ([(b"Content-Length", b"+1")], b"a", "not one number"),
        ([(b"Content-Length", b"1")], b"ab", "longer"),
        ([(b"Content-Length", b"3")], b"ab", "shorter"),
        ([], b"a", "longer"),
    ],
)
def test_refusals_repeat_no_value(headers, body, words):
    with pytest.raises(BadMessage, match=words) as caught:
        writer = RequestWriter(b"POST", b"/", [HOST, *headers])
        writer.body(body), writer.end()
    assert "secret" not in str(caught.value)
