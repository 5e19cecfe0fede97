import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.sandbox import Quotas, bootstrap
from safefetch.sandbox.messages import BadMessage, Reply, parse_reply


def sent(*fields):
    reader, writer = os.pipe()
    with open(reader, "rb") as incoming:
        bootstrap.send_reply(writer, *fields)
        os.close(writer)
        return incoming.read()


@pytest.mark.parametrize(
    ("error", "hint"),
    [
        (ValueError(), None),
        (MemoryError(), "memory_bytes"),
        (OSError(24, ""), "open_files"),
        (OSError(28, ""), "disk_bytes"),
    ],
)
def test_both_sides_agree(error, hint):
    assert parse_reply(sent(7, -9, bootstrap.hint_from(error)), 7) == Reply(-9, hint)


@pytest.mark.parametrize("fields", [(2, 0, 0), (1, 256, 0), (1, -65, 0), (1, 0, 4)])
def test_values_that_the_bootstrap_never_sends(fields):
    with pytest.raises(BadMessage):
        parse_reply(sent(*fields), 1)


@given(st.binary(max_size=12) | st.binary(min_size=2, max_size=2).map(b"\0\0\0\1\0".__add__))
def test_any_bytes_give_a_valid_reply_or_bad_message(data):
    try:
        reply = parse_reply(data, 1)
    except BadMessage:
        return
    assert len(data) == 7
    assert -64 <= reply.exit_code <= 255
    assert reply.hint in (None, *Quotas.__slots__)
