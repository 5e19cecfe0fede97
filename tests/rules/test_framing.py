import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.rules.budget import MAX_FRAMING_BYTES
from safefetch.rules.framing import FREE_PER_CHUNK, MAX_BLANKS, Framing, TooMuchFraming
from tests.support.origin import CHUNKED, chunk, head

HINT = head("Link: </a>", status=103)
BODY = b"0\r\n\r\n" + b" " * 600
RESPONSES = [
    (head(f"Content-Length: {len(BODY)}") + BODY, len(BODY)),
    (HINT + HINT.replace(b"\r", b"") + head(status=204), 0),
    (head(CHUNKED, status=304), 0),
    (head(CHUNKED) + chunk(BODY) + chunk(b"x") + chunk(b""), len(BODY) + 1),
    (HINT + head("TRANSFER-ENCODING:chunked") + b"00A;e=\n1 \r\n0123456789\r\n00\r\nT: 1\n\n", 10),
]


def fed(data, sizes=()):
    framing = Framing()
    for size in [*sizes, len(data)]:
        framing.feed(memoryview(data[:size]))
        data = data[size:]
    return framing


@pytest.mark.parametrize(("response", "body_bytes"), RESPONSES, ids=range(len(RESPONSES)))
@given(sizes=st.lists(st.integers(1, 60)), surplus=st.sampled_from([b"\n", b"\r\n\r\n", HINT]))
def test_a_surplus_is_noticed_under_any_chunking(response, body_bytes, sizes, surplus):
    assert fed(response, sizes).is_exactly_one_response(body_bytes)
    assert not fed(response + surplus, sizes).is_exactly_one_response(body_bytes)


@pytest.mark.parametrize(("response", "body_bytes"), RESPONSES, ids=range(len(RESPONSES)))
def test_every_split_and_a_byte_at_a_time(response, body_bytes):
    for sizes in ([1] * len(response), *([size] for size in range(len(response)))):
        assert fed(response, sizes).is_exactly_one_response(body_bytes)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (HINT + b"HTTP/1.1 200 OK\r\nX:", b"\0\r\n\r\n"),
        (head(CHUNKED) + chunk(BODY) + b"1;", b"x\r\n"),
        (head(CHUNKED) + b"0\r\nX:", b"\0\r\n\r\n"),
    ],
    ids=["header", "chunk extension", "trailer"],
)
@pytest.mark.parametrize("sizes", [(), [100] * 20], ids=["whole", "dripped"])
def test_a_long_run_of_blanks_is_refused_wherever_the_parser_would_see_it(before, after, sizes):
    fed(before + b" " * MAX_BLANKS + after, sizes)
    for run in (b" " * (MAX_BLANKS + 1), b"\n\t" * 300, b"\r " * 300):
        with pytest.raises(TooMuchFraming):
            fed(before + run + after, sizes)


def test_the_bound_is_exact_and_shared_by_all_the_parts():
    def response(padding):
        extension = b"1;" + b"e" * (FREE_PER_CHUNK + 96) + b"\r\nx\r\n"  # 100 over what is free
        chunks = chunk(b"x") * 3 + extension * 2
        return HINT + head(CHUNKED) + chunks + b"0\r\nT:" + b"t" * padding + b"\r\n\r\n"

    room = MAX_FRAMING_BYTES - len(HINT + head(CHUNKED)) - 200 - len(b"\nT:\r\n\r\n")
    assert fed(response(room)).is_exactly_one_response(5)
    with pytest.raises(TooMuchFraming):
        fed(response(room + 1))


def test_a_part_that_never_ends_is_refused():
    fed(b"x" * (MAX_FRAMING_BYTES + FREE_PER_CHUNK), [1000])
    with pytest.raises(TooMuchFraming):
        fed(b"x" * (MAX_FRAMING_BYTES + FREE_PER_CHUNK + 1), [1000])


def test_a_long_stream_of_small_chunks_is_not_refused():
    assert fed(head(CHUNKED) + chunk(b"x") * 90_000 + chunk(b"")).is_exactly_one_response(90_000)


def test_watching_stops_where_the_parser_will():
    assert not fed(head(CHUNKED) + b"zz\r\n" + b" " * 999 + b"\r\n").is_exactly_one_response(0)
