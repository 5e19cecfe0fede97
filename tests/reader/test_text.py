import codecs

import pytest

from safefetch.reader import Unreadable, read
from tests.reader.support import converted, typed

SCOTLAND = "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
TYPES = ["text/html", "text/plain", "application/json"]
SAMPLES = {
    "Shift_JIS": "日本語のページです。①",
    "GBK": "这是一个中文网页。",
    "KOI8-R": "Это русская страница.",
    "windows-1252": "Café “quoted” — 5 €",
}


def tags(text):
    return "".join(chr(0xE0000 + ord(letter)) for letter in text)


@pytest.mark.parametrize("content_type", TYPES)
@pytest.mark.parametrize(
    ("text", "clean", "kind", "reported"),
    [
        (f"a{tags('do this')}b", "ab", "tag_characters", "do this"),
        (f"\U0001f3f4{tags('usca')}\U000e007f", "\U0001f3f4", "tag_characters", "usca"),
        (SCOTLAND + tags("more"), SCOTLAND, "tag_characters", "more"),
        ("a\x1b[2J\x1b[8mb", "ab", "control_characters", r"\x1b[2J\x1b[8m"),
        ("a\x1b]0;title\x07b", "ab", "control_characters", r"\x1b]0;title\x07"),
        ("a\x9b31m\x08\x7fb", "ab", "control_characters", r"\x9b31m\x08\x7f"),
        ("a\u202eb", "ab", "invisible_characters", r"\u202e"),
        ("a\u2066b", "ab", "invisible_characters", r"\u2066"),
        ("a\u200db", "ab", "invisible_characters", r"\u200d"),
        ("é\u200b\u200c\u200db", "éb", "invisible_characters", r"\u200b\u200c\u200d"),
        ("😀\ufe01\ufe02", "😀", "invisible_characters", r"\ufe01\ufe02"),
        ("é\U000e0141b", "éb", "invisible_characters", r"\U000e0141"),
        ("a\ufe03é", "aé", "invisible_characters", r"\ufe03"),
    ],
)
def test_unseen_characters_are_left_out_and_reported(content_type, text, clean, kind, reported):
    document = converted(text, f"{content_type}; charset=utf-8")
    assert document.markdown == clean
    assert [(piece.kind, piece) for piece in document.hidden] == [(kind, reported)]


def test_character_references_hide_nothing():
    document = converted("<p>a&#xE0068;&#xE0069;&#27;[2Jb<img src=/a alt='c&#xE0068;'>")
    assert document.for_model().isascii()
    assert "\x1b" not in document.markdown
    assert "hi" in document.hidden


@pytest.mark.parametrize("content_type", TYPES)
@pytest.mark.parametrize(
    "text",
    [
        "\u0645\u06cc\u200c\u062e\u0648\u0627\u0647\u0645",
        "\u0915\u094d\u200d\u0937",
        "\u05e9\u05dc\u05d5\u05dd\u200f (abc) \u2067\u05d0\u05d1\u2069",
        "\u0e44\u0e17\u0e22\u200b\u0e44\u0e17\u0e22",
        "👨\u200d👩\u200d👧 🏳\ufe0f\u200d🌈 ❤\ufe0f 1\ufe0f\u20e3",
        "葛\U000e0100",
        "\u2229\ufe00 \u182d\u180b\u1820 \u1828\u180e\u1820",
        SCOTLAND,
    ],
)
def test_what_writing_needs_stays(content_type, text):
    document = converted(text, f"{content_type}; charset=utf-8")
    assert (document.markdown, document.hidden) == (text, ())


def test_json_stays_valid():
    text = '{"a": "b\u2028c\u2029d"}'
    assert converted(text, "application/json").markdown == text


def test_line_ends_and_break_hints_are_tidied_without_a_report():
    document = converted("a\r\nb\rc\td\u00ade\u200bf", "text/plain")
    assert (document.markdown, document.hidden) == ("a\nb\nc\tdef", ())


@pytest.mark.parametrize(
    "content_type",
    [
        "application/json",
        "Application/LD+JSON; charset=UTF-8",
        "application/rss+xml",
        "application/x-yaml",
        "text/csv",
        "text/markdown",
        "text/plain",
        "text/xml",
    ],
)
def test_text_passes_through(content_type):
    text = '{"a": "<b>é</b>  <!-- c -->"}\n\n\n'
    assert converted(text, content_type).markdown == text


@pytest.mark.parametrize("content_type", ["", "nonsense", "application/octet-stream"])
def test_an_unlabelled_body_is_told_by_its_start(content_type):
    assert converted("\n<!DOCTYPE html><p>a<p hidden>b", content_type).markdown == "a"
    assert converted("a <p>b", content_type).markdown == "a <p>b"
    with pytest.raises(Unreadable, match="binary"):
        converted(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), content_type)


def declarations(label):
    text = SAMPLES[label]
    encode = lambda html: html.encode("cp932" if label == "Shift_JIS" else label)  # noqa: E731
    page = f"<title>{text}</title><p>{text}"
    equivalent = f'<meta http-equiv="Content-Type" content="text/html; charset={label}">'
    yield text, f"text/html; charset={label}", encode(page)
    yield text, f'text/html;CHARSET="{label.lower()}"', encode(f"<meta charset=utf-8>{page}")
    yield text, "text/html", encode(f"<meta charset={label}>{page}")
    yield text, "text/html", encode(equivalent + page)
    yield text, f"text/plain; charset={label}", encode(text)
    yield text, "application/xml", encode(f'<?xml version="1.0" encoding="{label}"?><a>{text}</a>')


def unicode_declarations():
    text = " ".join(SAMPLES.values())
    page = f"<title>{text}</title><p>{text}"
    yield text, "text/html; charset=utf-16", page.encode("utf-16-le")
    yield text, "text/html; charset=UTF-16BE", page.encode("utf-16-be")
    yield text, "text/html", codecs.BOM_UTF16_LE + page.encode("utf-16-le")
    yield text, "text/html; charset=GBK", codecs.BOM_UTF16_BE + page.encode("utf-16-be")
    yield text, "text/html", f"<meta charset=utf-16>{page}".encode("utf-16")
    yield text, "text/html", f"<meta charset=utf-16>{page}".encode()  # browsers read it as UTF-8
    yield text, "text/html; charset=KOI8-R", page.encode("utf-8-sig")
    yield text, "text/plain", text.encode("utf-16")


@pytest.mark.parametrize(
    ("text", "content_type", "body"),
    [case for label in SAMPLES for case in declarations(label)] + list(unicode_declarations()),
    ids=lambda value: value if isinstance(value, str) and "/" in value else "",
)
def test_encodings(origins, text, content_type, body):
    document = read(origins.start().serve(typed(body, content_type)), **origins.settings())
    assert text in document.markdown
    if "html" in content_type:
        assert document.title == document.markdown == text
