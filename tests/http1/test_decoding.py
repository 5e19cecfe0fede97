import gzip
import random
import sys
import zlib

import brotli
import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefetch.http1.codings import STEP, inflaters
from safefetch.http1.decoding import BodyDecoder, content_codings, decodable
from safefetch.rules.budget import Budget, Caps
from safefetch.rules.url import parse_url
from tests.support.refusals import refused
from tests.support.zstd import zstd

CODINGS = [
    (b"", bytes),
    (b"gzip", gzip.compress),
    (b"gzip", lambda body: gzip.compress(body[:7]) + gzip.compress(body[7:])),
    (b"deflate", zlib.compress),
    (b"deflate", lambda body: zlib.compress(body, wbits=9)),
    (b"deflate", lambda body: zlib.compress(body, wbits=-15)),
    (b"br", lambda body: brotli.compress(body, quality=2)),
    (b"zstd", lambda body: zstd.compress(body[:7]) + zstd.compress(body[7:])),
    (b"deflate, identity, GZIP", lambda body: gzip.compress(zlib.compress(body))),
]
bodies = st.builds(
    bytes.__mul__, st.binary(max_size=64), st.sampled_from([1, 2, 50, 5000, STEP // 16])
)
cuts = st.lists(st.integers(1, 40), max_size=12)


def pieces(data, sizes):
    for size in [*sizes, len(data)]:
        if data:
            yield data[:size]
        data = data[size:]


def decode(coding, data, sizes=(), limit=None, truncate=False, output=None, is_framed=True):
    budget = Budget(Caps(budget_bytes=limit), parse_url("http://a.test"))
    decoder = BodyDecoder(content_codings(coding), budget, truncate=truncate)
    output = [] if output is None else output
    for piece in pieces(data, sizes):
        output.extend(decoder.feed(piece))
        if decoder.truncated:
            return b"".join(output), True
    decoder.finish(is_framed)
    return b"".join(output), decoder.truncated


@pytest.mark.parametrize(("coding", "encode"), CODINGS)
class TestEveryCoding:
    @given(body=bodies, sizes=cuts)
    def test_any_chunking_gives_the_body(self, coding, encode, body, sizes):
        data = encode(body)
        limit = max(len(body), len(data))
        assert decode(coding, data, sizes, limit) == (body, False)
        assert decode(coding, data, sizes, limit, truncate=True) == (body, False)

    @given(body=bodies.filter(len), sizes=cuts, share=st.floats(0, 1))
    def test_the_budget_is_never_passed(self, coding, encode, body, sizes, share):
        data, limit, output = encode(body), int(share * (len(body) - 1)), []
        with refused("too_many_bytes", f"budget_bytes={limit}"):
            decode(coding, data, sizes, limit, output=output)
        assert sum(map(len, output)) <= limit
        start, truncated = decode(coding, data, sizes, limit, truncate=True)
        assert truncated and body.startswith(start) and len(start) <= limit
        assert len(start) == limit or len(data) > limit

    def test_incompressible_and_empty_bodies(self, coding, encode):
        for body in (random.Random(0).randbytes(300_000), b""):
            assert decode(coding, encode(body)) == (body, False)
        assert decode(coding, b"") == (b"", False)


@pytest.mark.parametrize(("coding", "encode"), CODINGS[1:])
def test_a_bomb_comes_in_small_steps(coding, encode):
    output = []
    assert decode(coding, encode(bytes(STEP * 40)), output=output) == (bytes(STEP * 40), False)
    assert max(map(len, output)) <= 2 * STEP


@pytest.mark.parametrize(("coding", "encode"), CODINGS[1:])
def test_a_cut_stream_is_an_error(coding, encode):
    data = encode(b"some text " * 30)
    first_member = {len(gzip.compress(b"some te")), len(zstd.compress(b"some te"))}
    if coding == b"gzip":  # a member that lacks only its trailer is whole
        first_member |= {end - n for end in (*first_member, len(data)) for n in range(1, 9)}
    trailer = 8 if b"GZIP" in coding else 4 * (coding == b"deflate" and data[0] & 15 == 8)
    for length in set(range(1, len(data) - trailer)) - first_member:
        with pytest.raises(httpx.DecodingError, match=r"http://a\.test.*cut short"):
            decode(coding, data[:length])
        part, truncated = decode(coding, data[:length], truncate=True)
        assert truncated and (b"some text " * 30).startswith(part)


@given(body=bodies.filter(len), sizes=cuts, level=st.sampled_from([0, 1, 9]))
def test_gzip_that_a_server_left_unfinished(body, sizes, level):
    whole = gzip.compress(body, level)
    for missing in range(1, 9):
        assert decode(b"gzip", whole[:-missing], sizes, is_framed=False) == (body, False)
    packer = zlib.compressobj(level, wbits=31)
    flushed = packer.compress(body) + packer.flush(zlib.Z_SYNC_FLUSH)
    assert decode(b"gzip", flushed, sizes) == (body, False)
    with pytest.raises(httpx.DecodingError, match="cut short"):
        decode(b"gzip", flushed, sizes, is_framed=False)
    with pytest.raises(httpx.DecodingError):  # what there is of the checksum must be right
        decode(b"gzip", whole[:-8] + bytes([whole[-8] ^ 1]), sizes)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("safefetch.http1.decoding.inflaters", dict)
    with pytest.raises(httpx.DecodingError, match=r"'br', is not supported until brotli>=1\.2 is"):
        decode(b"br", b"x")


@pytest.mark.parametrize("coding", [b"gzip", b"deflate", b"br", b"zstd"])
def test_damage_is_an_error(coding):
    with pytest.raises(httpx.DecodingError, match="damaged"):
        decode(coding, b"\xff" * 50)


def test_what_follows_the_last_member_is_ignored():
    assert decode(b"gzip", gzip.compress(b"a") + b"\0\0" + gzip.compress(b"b"), [1] * 30)[0] == b"a"
    assert decode(b"deflate", zlib.compress(b"a") + gzip.compress(b"b"))[0] == b"a"


def test_a_layer_between_two_others_is_metered():
    empty_blocks = b"\x00\x00\x00\xff\xff" * 1000 + b"\x01\x00\x00\xff\xff"
    assert decode(b"deflate, gzip", gzip.compress(empty_blocks), limit=5005) == (b"", False)
    with refused("too_many_bytes"):
        decode(b"deflate, gzip", gzip.compress(empty_blocks), limit=5004)


def test_a_zstd_window_over_8_mib_is_an_error():
    def frame(window_log):
        packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: window_log})
        return packer.compress(b"a") + packer.flush()

    assert decode(b"zstd", frame(23))[0] == b"a"
    with pytest.raises(httpx.DecodingError):
        decode(b"zstd", frame(24))


@pytest.mark.parametrize("coding", [b"compress", b"gzip, gzip, gzip", b"gzip, \xff\x1b," * 99])
def test_unsupported_codings_are_named(coding):
    with pytest.raises(httpx.DecodingError, match="not supported") as caught:
        decode(coding, b"x")
    assert str(caught.value).isprintable() and len(str(caught.value)) < 200


def test_coding_names():
    assert content_codings(b"X-Gzip, none,, zip, UTF-8, br") == [b"br", b"gzip"]


def test_a_declared_length_is_refused_early():
    budget = Budget(Caps(budget_bytes=10), parse_url("http://a.test"))
    BodyDecoder([], budget, truncate=False).expect(10)
    BodyDecoder([], budget, truncate=True).expect(11)
    with refused("too_many_bytes"):
        BodyDecoder([], budget, truncate=False).expect(11)


def test_only_what_can_be_decoded_is_advertised(monkeypatch):
    assert decodable() == b"gzip, deflate, br, zstd"
    assert decodable(b"GZIP ;q=0.5;a, sdch, *, identity") == b"GZIP ;q=0.5;a, identity"
    assert decodable(b"sdch") == b"identity"
    monkeypatch.setattr(brotli, "Decompressor", object)  # before 1.2, it had no output limit
    assert list(inflaters.__wrapped__()) == [b"gzip", b"deflate", b"zstd"]
    for module in ("brotli", zstd.__name__):
        monkeypatch.setitem(sys.modules, module, None)
    assert list(inflaters.__wrapped__()) == [b"gzip", b"deflate"]


@given(sizes=cuts, extra=st.binary(max_size=9), flags=st.integers(0, 31))
def test_every_kind_of_gzip_header(sizes, extra, flags):
    packed = gzip.compress(b"text")
    header = packed[:3] + bytes([flags]) + packed[4:10]
    header += (len(extra).to_bytes(2, "little") + extra) * bool(flags & 4)
    header += b"name\0" * bool(flags & 8) + b"\0" * bool(flags & 16)
    header += (zlib.crc32(header) & 0xFFFF).to_bytes(2, "little") * bool(flags & 2)
    assert zlib.decompress(header + packed[10:], wbits=31) == b"text"
    assert decode(b"gzip", (header + packed[10:]) * 2, sizes) == (b"texttext", False)


def test_an_endless_gzip_header_is_an_error():
    with pytest.raises(httpx.DecodingError, match="header is too long"):
        decode(b"gzip", b"\x1f\x8b\x08\x08" + b"a" * 200_000)
