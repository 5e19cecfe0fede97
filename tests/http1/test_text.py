import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.http1.text import TextDecoder, decode_text

GERMAN, JAPANESE = "Die Fähre fährt über den Fluss.", "フェリーは毎朝九時に港を出発します。"
FEED = '<?xml version="1.0" encoding="{}"?><a>' + GERMAN + "</a>"
PAGE = '<html><meta charset="{}">' + JAPANESE
CASES = [
    ("text/plain", GERMAN, "utf-8", b""),
    ("text/plain; charset=latin1", GERMAN + "€", "cp1252", b""),
    ("text/plain; charset=latin1", GERMAN, "utf-8", codecs.BOM_UTF8),
    ("text/csv; charset=utf-16", GERMAN + "𝄞", "utf-16-be", codecs.BOM_UTF16_BE),
    ("text/plain; charset=gb2312", "喆𝄞 渡轮", "gb18030", b""),
    ("text/plain; charset=iso-2022-jp", JAPANESE, "iso2022_jp", b""),
    ("text/plain; charset=zlib", GERMAN, "utf-8", b""),
    ("application/json", PAGE.format("shift_jis"), "utf-8", b""),
    ("text/html", PAGE.format("shift_jis"), "shift_jis", b""),
    ("text/html", PAGE.format("iso-2022-jp"), "iso2022_jp", b""),
    ("text/html", "<p>" + GERMAN, "cp1252", b""),
    ("text/html; charset=utf-8", PAGE.format("shift_jis"), "utf-8", b""),
    ("application/rss+xml", FEED.format("iso-8859-1"), "latin-1", b""),
    ("application/xml", FEED.format("utf-16"), "utf-16-le", b""),
    ("text/xml", "<a><meta charset='koi8-r'>" + GERMAN, "utf-8", b""),
]
cuts = st.lists(st.integers(1, 9), max_size=40)


def in_pieces(content_type, body, sizes):
    decoder, at, text = TextDecoder(content_type), 0, ""
    for size in [*sizes, len(body)]:
        text += decoder.decode(body[at : at + size])
        at += size
    return text + decoder.decode(b"", final=True)


@pytest.mark.parametrize(("content_type", "text", "codec", "bom"), CASES)
class TestEachDeclaration:
    def test_the_text_is_right(self, content_type, text, codec, bom):
        body = bom + text.encode(codec)
        assert decode_text(content_type, body)[1] == in_pieces(content_type, body, [1] * 99) == text

    @settings(max_examples=60)
    @given(start=st.integers(0, 60), junk=st.binary(max_size=30), sizes=cuts)
    def test_pieces_agree_on_any_bytes(self, content_type, text, codec, bom, start, junk, sizes):
        body = (bom + text.encode(codec))[:start] + junk
        assert in_pieces(content_type, body, sizes) == decode_text(content_type, body)[1]


@pytest.mark.parametrize("media_type", ["text/event-stream", "text/html", "text/xml", None])
def test_a_stream_is_not_held_up(media_type):
    decoder = TextDecoder(media_type)
    assert [decoder.decode(b"a\n"), decoder.decode(b"<b>\n")] == ["a\n", "<b>\n"]


@pytest.mark.parametrize("text", ["<meta", "<p>Fähre <META", "<p>Fähre 日本"])
def test_a_page_may_be_cut_anywhere(text):
    assert decode_text("text/html", text.encode())[1] == text
    assert decode_text("text/html", text.encode()[:-1])[1].startswith(text[:-1])
