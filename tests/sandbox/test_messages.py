import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.sandbox.inside import interpreter, replies
from safefetch.sandbox.messages import BadReply, Outcome, parse_outcome, parse_replies


@pytest.fixture
def sent(monkeypatch):
    def sent(cell, kind, data):
        reader, writer = os.pipe()
        monkeypatch.setattr(replies, "pipe", writer)
        monkeypatch.setattr(replies, "cell", cell)
        with open(reader, "rb") as incoming:
            replies.send(kind, data)
            os.close(writer)
            return incoming.read()

    return sent


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        (ValueError(), None),
        (MemoryError(), "memory_bytes"),
        (OSError(24, ""), "open_files"),
        (OSError(28, ""), "disk_bytes"),
    ],
)
def test_both_sides_agree(sent, error, hint):
    data = sent(7, replies.FINISHED, replies.OUTCOME.pack(3, interpreter.hint_from(error)))
    ((kind, outcome),) = parse_replies(data, 7)
    assert (kind, parse_outcome(outcome)) == (replies.FINISHED, Outcome(3, hint))


def test_long_data_goes_in_atomic_writes(sent):
    parts = [data for _, data in parse_replies(sent(1, replies.VALUE, b"x" * 10_000), 1)]
    assert (b"".join(parts), len(parts)) == (b"x" * 10_000, 3)


def test_what_is_left_from_an_earlier_cell_is_skipped(sent):
    assert list(parse_replies(sent(1, replies.IMAGE_PART, b"x"), 2)) == []


@pytest.mark.parametrize(
    "fields",
    [(2, replies.VALUE, b""), (1, 99, b""), (1, replies.STARTED, b""), (1, 6, b"\0\4")],
)
def test_values_that_the_interpreter_never_sends(sent, fields):
    with pytest.raises(BadReply):
        [parse_outcome(data) for _, data in parse_replies(sent(*fields), 1)]


@given(st.binary(max_size=20) | st.binary(max_size=9).map(b"\1\0\0\0\1\0".__add__))
def test_any_bytes_give_whole_messages_or_bad_message(data):
    try:
        found = list(parse_replies(data, 1))
    except BadReply:
        return
    assert sum(replies.HEAD.size + len(part) for _, part in found) <= len(data)
    assert all(kind <= replies.FINISHED for kind, _ in found)
