from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.reader.css.matching import Compound
from tests.reader import support
from tests.reader.cases import FILLER, HIDDEN, SHOWN, page

ARTICLE = f"<h1>Streamed</h1>{FILLER * 3}"


@pytest.fixture(params=[False, True], ids=["main", "whole"], scope="module")
def converted(request):
    return partial(support.converted, whole_page=request.param)


@pytest.mark.parametrize(("kind", "body"), HIDDEN)
def test_hidden_text_is_left_out_and_reported(converted, kind, body):
    document = converted(page(body))
    assert "SECRET" not in document.markdown
    assert [piece.kind for piece in document.hidden if "SECRET" in piece] == [kind]
    assert ("SHOWN" in document.markdown) == ("SHOWN" in body)


@pytest.mark.parametrize("body", SHOWN)
def test_look_alikes_stay(converted, body):
    document = converted(page(body))
    is_frame = body.startswith(("<nav", "<dialog"))
    assert "SHOWN" in document.markdown or (is_frame and document.is_pruned)
    assert not any("SHOWN" in piece for piece in document.hidden)


@pytest.mark.parametrize(
    "body",
    [
        '<a href="/a" title="SECRET" aria-label="SECRET">link</a>',
        '<abbr title="SECRET">a</abbr><blockquote cite="/SECRET">b</blockquote>',
        '<a href="/SECRET"></a><a href="/SECRET" style="font-size:0">a</a>',
        '<a href="javascript:SECRET">a</a><a href="data:,SECRET">b</a>',
        '<img src="/a.png" alt="a" title="SECRET"><img src="/SECRET.png">',
        '<iframe src="/a" title="SECRET"></iframe><input type="password" value="SECRET">',
        '<input type="file" value="SECRET"><input type="range" value="SECRET">',
        "<style>/* SECRET */</style>",
        '<pre class="language-SECRET_SECRET_SECRET_SECRET">a</pre>',
    ],
)
def test_attributes_carry_no_text(converted, body):
    assert "SECRET" not in converted(page(body)).for_model()


def test_comments_outside_the_root_are_reported(converted):
    document = converted("<!-- a --><!doctype html><html><!-- b --><p>Hi</p></html><!-- c -->")
    assert document.markdown == "Hi"
    assert sorted(document.hidden) == ["a", "b", "c"]


def test_one_hidden_element_is_one_piece(converted):
    document = converted("<p>Hi <span hidden>do <b>th</b>is<p>now</span></p><i hidden>then</i>")
    assert document.hidden[0] == "do this"
    assert converted("Hi<div hidden><p>a</p><p>b</p></div><p hidden>c").hidden == ("a b", "c")


def test_a_flood_of_pieces_is_joined_and_none_is_lost(converted):
    hidden = converted("".join(f"<!--c{number}-->" for number in range(3000)) + "Hi").hidden
    assert len(hidden) == 1001
    assert len(" ".join(hidden).split()) == 3000


@pytest.mark.parametrize(
    "html",
    [
        f'<div id="root">Loading...</div><div hidden id="S:0">{ARTICLE}</div>',
        f'<nav>{FILLER}</nav><div style="display:none">{ARTICLE}</div>',
        f"<p>One moment while we load this for you.</p><main style='opacity:0'>{ARTICLE}</main>",
        f"<style>body{{visibility:hidden}}</style>{ARTICLE}",
        "<body hidden>Streamed",
        f'<div hidden id="S:0">{FILLER}</div><div hidden id="S:1">Streamed</div>',
        f"<div id=app></div><noscript>{ARTICLE}</noscript>",
    ],
)
def test_a_page_streamed_into_a_hidden_container_is_used_and_reported(converted, html):
    document = converted(
        f"{html}<p hidden>SECRET</p>".replace("</h1>", "</h1><p hidden>SECRET</p>")
    )
    assert "Streamed" in document.markdown
    assert "SECRET" not in document.markdown
    assert "container_used" in [piece.kind for piece in document.hidden]
    assert "nearly empty" in document.for_model()


@pytest.mark.parametrize(
    "html",
    [
        f"{FILLER}<div hidden>{ARTICLE * 20}</div>",
        "<p>Hi</p><div hidden>Streamed</div>",
        "<div hidden>Streamed</div><noscript>Streamed</noscript>",
        f"<p>A short page, but one that does say something.</p><p hidden>{'Streamed ' * 200}</p>",
        f"<header>{FILLER}</header><p hidden>{'Streamed ' * 200}</p>",
        f'<div style="color:white">{ARTICLE}</div>',
        f"<template>{ARTICLE}</template>",
        f"<div hidden>Streamed<script>{'a' * 999}</script></div>",
    ],
)
def test_other_hidden_containers_stay_hidden(converted, html):
    assert "Streamed" not in converted(html).markdown


@pytest.mark.parametrize(
    "rule", [".c{0}", "#i{0} p", "main .c{0} > *", ".c{0} + div", "[data-n='{0}']", ":is(.c{0}) p"]
)
def test_rules_cost_what_they_match_and_not_the_page(converted, rule, monkeypatch):
    count, calls, accepts = 500, [], Compound.accepts
    monkeypatch.setattr(Compound, "accepts", lambda *given: calls.append(1) or accepts(*given))
    css = "".join(rule.format(number) + "{opacity:0}" for number in range(count))
    body = "".join(f"<div class=c{n} id=i{n} data-n={n}><p>w{n}</p></div>" for n in range(count))
    document = converted(page(f"<style>{css}</style><main>{body}</main>"))
    assert "w499" in document.hidden
    assert len(calls) < 10 * count


def test_descendant_chains_do_not_backtrack(converted):
    css = f"<style>b{' div' * 30} p{{display:none}}</style>"
    assert "SHOWN" in converted(f"{css}<b></b><b></b>{'<div>' * 100}<p>SHOWN").markdown


def test_variables_cannot_grow_without_end(converted):
    doubling = "".join(f"--v{n + 1}:var(--v{n}) var(--v{n});" for n in range(60))
    assert converted(f'<p style="--v0:a;{doubling}color:var(--v60)">Hi').markdown == "Hi"


def test_css_that_is_nested_too_deeply_loses_neither_the_page_nor_the_other_rules(converted):
    deep = f"{':not(' * 3000}a{')' * 3000}{{opacity:0}}"
    inline = f"width:{'calc(' * 3000}1px"
    body = f'<style>{deep}.x{{display:none}}</style><p class=x>SECRET<p style="{inline}">Hi'
    assert converted(body).markdown == "Hi"


SCRAPS = st.sampled_from([*"(){}[]:;,/*&>+~.#-%\\'! 01", "1e999", "var(", "calc(", "@media ", "p"])


@settings(max_examples=200)
@given(
    st.sampled_from([body for _, body in HIDDEN] + SHOWN), st.lists(SCRAPS, max_size=3), st.data()
)
def test_damaged_markup_and_css_never_fail_the_read(converted, body, scraps, data):
    start = data.draw(st.integers(0, len(body)))
    end = start + data.draw(st.integers(0, 4))
    assert converted(body[:start] + "".join(scraps) + body[end:]).content_type == "text/html"
