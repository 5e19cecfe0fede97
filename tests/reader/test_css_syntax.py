"""The cutter that spares tinycss2 most of its work must agree with it."""

import pytest
import tinycss2
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.reader.css import cascade
from safefetch.reader.css.syntax import statements
from tests.reader.cases import page
from tests.reader.support import converted

SCRAPS = [*"{}()[];:,'\"\\/* \na", "/*", "*/", "url(", "@m ", "a{b:c}", "--x:", "<!--", "-->"]


def shape(tokens):
    """The kinds of token, nested, without the errors that only say that something was open."""
    return [
        (token.type, shape(getattr(token, "content", None) or getattr(token, "arguments", [])))
        for token in tokens
        if token.type not in ("comment", "error", "whitespace")
    ]


@settings(max_examples=600)
@given(st.lists(st.sampled_from(SCRAPS), max_size=14).map("".join))
def test_a_sheet_is_cut_into_the_rules_that_tinycss2_finds(css):
    rules = tinycss2.parse_stylesheet(css, skip_comments=True, skip_whitespace=True)
    expected = [shape(rule.content) for rule in rules if getattr(rule, "content", None) is not None]
    bodies = [body for _, body in statements(css, is_sheet=True) if body is not None]
    assert [shape(tinycss2.parse_component_value_list(body)) for body in bodies] == expected


@pytest.mark.parametrize(
    ("css", "is_hidden"),
    [
        (".absent,.x{display:none}", True),
        (".absent::-moz-thing,.x{display:none}", False),
        (".absent:bogus,.x{display:none}", False),
        ("p:not(.absent){display:none}", True),
        (r".\78 {display:none}", True),
        (r".md\:a{display:none}", True),
        ('p[title=".absent,"]{display:none}', True),
        ("/* .absent */.x{content:'}';background:url(a;});DISPLAY :none}", True),
        (".x{display:none;--a:{}display:block}", True),
        (".x{a:(;display:none;)}", False),
    ],
)
def test_screening_changes_no_verdict(css, is_hidden):
    html = page(f'<style>{css}</style><p class="x md:a" title=".absent,">WORD</p>')
    assert ("WORD" not in converted(html).markdown) == is_hidden


@pytest.mark.parametrize(
    ("css", "is_hidden"),
    [
        (".x{display:none}@media(max-width:400px){.x{color:red}}", True),
        (".x{display:none}@media(max-width:400px){.x{display:block}}", False),
        (".x{display:var(--d)}body{--d:none}@media(max-width:400px){body{--d:block}}", False),
        (".x{opacity:.1}body{opacity:.2}@media(max-width:400px){body{opacity:1}}", False),
        (".x{display:none}body:hover .x{color:red}body:hover .x{display:block}", False),
    ],
)
def test_text_is_hidden_only_if_every_view_hides_it(css, is_hidden):
    html = page(f'<style>{css}</style><p class="x">WORD</p>')
    assert ("WORD" not in converted(html).markdown) == is_hidden


def test_rules_for_other_pages_are_never_parsed(monkeypatch):
    monkeypatch.setattr(cascade, "SelectorParser", None)
    css = ".absent p{display:none}@media screen{#absent{color:red}}p{cursor:pointer}"
    assert converted(f"<style>{css}</style><p>Hi").markdown == "Hi"
