"""The server name in a tunnel's first bytes."""

from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.rules.client_hello import MALFORMED, MAX_HELLO_BYTES, NOT_TLS, Hello, read_hello
from tests.rules.hellos import client_hello, hello_with, names, records, sized

HELLO = client_hello("raw.site.test")


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (HELLO, Hello(True, "raw.site.test")),
        (HELLO + b"\x17early data", Hello(True, "raw.site.test")),
        (records(HELLO[5:], 50), Hello(True, "raw.site.test")),
        (hello_with(names(b"A.Test")), Hello(True, "a.test")),
        (client_hello(None), Hello(True)),
        (hello_with(None), Hello(True)),
        (b"GET / HTTP/1.1\r\n", NOT_TLS),
        (hello_with(names(b"a.test") + names(b"b.test")), MALFORMED),
        (hello_with(names(b"a.test", b"b.test")), MALFORMED),
        (hello_with(names(b"b.test\0.a.test")), MALFORMED),
        (hello_with(names(b"b.test@a.test")), MALFORMED),
        (hello_with(names(b"a.test"), after=b"\x01"), MALFORMED),
        (hello_with(names(b"a.test")[:-1]), MALFORMED),
        (records(HELLO[5:50]) + b"\x15\x03\x01\0\0" + records(HELLO[50:]), MALFORMED),
        (b"\x16\x03\x01\0\0" * 100, MALFORMED),
        (b"\x16\x03\x01\xff\xff", MALFORMED),
        (b"\x15\x03\x01\0\x02\x01\x5a" + HELLO, MALFORMED),
        (b"\x15", None),
        (b"\x15 is no record", NOT_TLS),
        # Some servers ignore a record's version, and would read a name here.
        (b"\x16\x04" + HELLO[2:], Hello(True, "raw.site.test")),
        (b"\x16\x01\0\0\0" + HELLO, Hello(True, "raw.site.test")),
        (b"\x16\x01\0\0\x07\0\0\0", NOT_TLS),  # a MongoDB message of 278 bytes
        (b"\x16\x03\x01\0\x04\0\0\0\0" + HELLO, MALFORMED),
        (b"\x16\x01\0\x01\0\xa6", NOT_TLS),  # a MySQL login of 278 bytes
        (b"\x16\x01\0\x01\0", None),
        (b"\x15\x03", MALFORMED),
        (records(b"\x01\x01" + HELLO[7:]), None),
        (records(b"\x02" + HELLO[6:]), MALFORMED),
        (hello_with(names(b"a.test") + b"\x01\0" + sized(2, bytes(300))), Hello(True, "a.test")),
        (hello_with(b"\0\x01\0\0" + names(b"a" * 254)), Hello(True, "a" * 254)),
        (hello_with(names(b"a" * 255)), MALFORMED),
        (hello_with(names(b"a.test") + b"\0\x15\0\x01"), MALFORMED),
        (hello_with(names(b"a.test"), suites=300), Hello(True, "a.test")),
        (hello_with(b""), Hello(True)),
        (records(b"\x01" + sized(3, hello_with(b"")[9:] + names(b"a.test"))), MALFORMED),
    ],
    ids=count(),
)
def test_reading_a_hello(data, expected):
    assert read_hello(data) == expected


@pytest.mark.parametrize("data", [HELLO, records(HELLO[5:], 50)], ids=["whole", "split"])
def test_part_of_a_hello_is_no_verdict(data):
    assert {read_hello(data[:size]) for size in range(len(data))} == {None}


@given(st.dictionaries(st.integers(0, len(HELLO) - 1), st.integers(0, 255), max_size=5))
def test_a_damaged_hello_yields_no_name_that_is_not_in_it(changes):
    data = bytes(changes.get(at, byte) for at, byte in enumerate(HELLO))
    hello = read_hello(data)
    assert hello is None or (hello.server_name or "").encode() in data.lower()


def padded(size):
    return hello_with(b"\0\x15" + sized(2, bytes(size)) + names(b"a.test"))


def test_the_largest_hello():
    size = 20_000 + MAX_HELLO_BYTES - len(padded(20_000))
    assert read_hello(padded(size)) == Hello(True, "a.test")
    assert read_hello(padded(size + 1)) == MALFORMED


def test_the_most_records():
    size = 64 - len(padded(0)[5:]) + 64
    assert read_hello(records(padded(size)[5:], 2)) == Hello(True, "a.test")
    assert read_hello(records(padded(size + 1)[5:], 2)) == MALFORMED
