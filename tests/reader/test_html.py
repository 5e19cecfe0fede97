import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch.reader import convert
from tests.reader.support import converted

SITE = "https://www.site.test"


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        ("<h1>One</h1><h3>Three</h3><p>A <b>b</b> <i>c</i>", "# One\n\n### Three\n\nA **b** *c*"),
        ("<ul><li>a<ol start=3><li>b</ol></ul>", "- a\n\n  3. b"),
        ("<ul><li><input type=checkbox checked>a<li><input type=checkbox>b", "- [x] a\n- [ ] b"),
        ("<table><tr><th>a<th>b<tr><td><td>x|y</table>", "| a | b |\n| --- | --- |\n|  | x\\|y |"),
        ("10<sup>3</sup>", "10<sup>3</sup>"),
        ('<div style="display:flex"><span>a</span><span>b</span></div>', "a b"),
        ('<span style="display:block">a</span>b', "a\n\nb"),
        ("<span>a</span><span>b</span><em> </em>c", "ab c"),
        ("<a href='../a b?c#d'>x</a>", f"[x]({SITE}/a%20b?c#d)"),
        ("<a href='//cdn.site.test/'>x</a>", "[x](https://cdn.site.test/)"),
        ("<base href='/v2/'><a href=a>x</a>", f"[x]({SITE}/v2/a)"),
        ("<base href='javascript:'><a href=a>x</a>", f"[x]({SITE}/docs/a)"),
        ("<a href='http://['>x</a> <a name=y>y</a>", "x y"),
        ("Wow!<a href=/a>x</a>", f"Wow! [x]({SITE}/a)"),
        ("<img src=/a.png alt='A [cat]'>", f"![A (cat)]({SITE}/a.png)"),
        ("<img src='data:image/png;base64,AAAA' alt='A cat'>", "A cat"),
        ("<iframe src=/a></iframe>", f"[Embedded page]({SITE}/a)"),
        ("<meta http-equiv=Refresh content='0; URL=/b'>", f"[This page redirects](<{SITE}/b>)"),
        (
            "<pre><code class=language-py>a &lt; b\n\n\n\tc</code></pre>",
            "```py\na < b\n\n\n\tc\n```",
        ),
        ("<div class=highlight-c><div><pre>a</pre></div></div>", "```c\na\n```"),
        ("<pre>```\n<a href=/a>x</a><br><b>y</b></pre>", "````\n```\nx\ny\n````"),
        ("<pre><div>a</div><div> b\n</div>c</pre>", "```\na\n b\nc\n```"),
        ("<table><tr><td>1<td><pre>a\n  b</pre><td>2</table>", "1\n\n```\na\n  b\n```\n\n2"),
        ("<a href=/a><b><pre>a\n  b</pre></b></a>", "```\na\n  b\n```"),
        ("<table><tr><td><h1>T</h1><p>a<p>b</table>", "# T\n\na\n\nb"),
    ],
)
def test_markdown(html, markdown):
    assert converted(html).markdown.strip() == markdown


def test_metadata_for_a_link_preview():
    document = converted(
        "<title>\n A  &amp; B\U000e0041 </title><meta name=Description content=' About\nit '>"
        "<meta property=og:title content=Other><meta property=og:image content=/a.png>"
        "<meta property=og:image content=/b.png><meta property=og:url content=javascript:a>"
        "<meta property=og:image:width content=10><svg><title>Icon</title></svg>"
    )
    assert (document.title, document.description) == ("A & B", "About it")
    assert document.open_graph == {"title": "Other", "image": f"{SITE}/a.png", "image:width": "10"}


def test_open_graph_stands_in_for_a_missing_title_and_description():
    document = converted("<meta property=og:title content=T><meta name=og:description content=D>")
    assert (document.title, document.description) == ("T", "D")
    assert document.notes == ("The page shows no text. It may need JavaScript.",)


def test_self_closed_xhtml_tags_do_not_swallow_the_page():
    xhtml = (
        '<?xml version="1.0"?><html><head><title/><script src="a"/></head><body>Hi</body></html>'
    )
    assert converted(xhtml, "application/xhtml+xml").markdown == "Hi"


def test_xhtml_cdata_is_text_and_its_style_rules_apply():
    xhtml = (
        "<style><![CDATA[p > b {display: none}]]></style><!-- <![CDATA[ -->"
        "<p><b>SECRET</b></p><pre><![CDATA[a < b && <c/>]]></pre>"
    )
    assert converted(xhtml, "application/xhtml+xml").markdown == "```\na < b && <c/>\n```"


def test_a_textarea_keeps_its_indents():
    assert converted("<textarea>if a:\n    b</textarea>").markdown == "```\nif a:\n    b\n```"


def test_a_misplaced_title_counts_and_a_drawing_s_does_not():
    assert converted("<svg><title>Icon</title></svg><div><title>Page</title></div>").title == "Page"


@pytest.mark.parametrize("tag", ["<div>", "<b>", "<ul><li>", "<blockquote>", "<table><tr><td>"])
def test_text_survives_nesting_that_the_converter_would_cut(tag):
    markdown = converted(tag * 2000 + "<p>one</p><p>two</p><pre>a\n b</pre>").markdown
    assert re.findall(r"\w+|```", markdown) == ["one", "two", "```", "a", "b", "```"]


def test_bare_tags_past_the_nesting_limit_give_up_their_text():
    document = converted("<div>" * 11_000 + "deep<p hidden>SECRET</p>" + "</div>" * 11_000 + "end")
    assert document.markdown.split() == ["deep", "end"]


def test_other_text_past_the_nesting_limit_is_dropped_and_reported():
    document = converted("a" + "<div>" * 11_000 + "<div hidden>deep" + "</div>" * 11_001 + "end")
    assert document.markdown.split() == ["a", "end"]
    assert [(piece.kind, piece) for piece in document.hidden] == [("too_deep", "deep")]
    assert "left out" in document.for_model()


def test_unclosed_tags_in_a_long_table_are_not_taken_for_nesting():
    document = converted("<table>" + "<tr><td><div class=a>cell" * 11_000)
    assert document.markdown.count("cell") == 11_000


def test_text_that_outgrows_its_page_is_cut_and_reported(monkeypatch):
    monkeypatch.setattr(convert, "_MIN_TEXT_LIMIT", 0)
    html = f"<base href=/{'a' * 500}/>" + "<a href=b>c</a> " * 100
    document = converted(html, whole_page=True)
    assert len(document.markdown) == 2 * len(html)
    assert "cut after" in document.notes[0]


TAGS = (
    "a href=/a|b|blockquote|br|button|caption|code|dd|del|details|div|dl|dt|em|figure|h1|h2|hr|li|"
    "ol|p|pre|q|rt|ruby|span|sub|summary|sup|table|tbody|td|td colspan=2|td rowspan=2|tfoot|th|"
    "thead|tr|ul|x-a"
)
SOUP = st.lists(st.tuples(st.sampled_from(TAGS.split("|")), st.integers(0, 3)), max_size=40)


@settings(max_examples=500)
@given(SOUP)
def test_no_word_is_lost_whatever_the_tags(soup):
    html = "".join(
        f"<{tag}>" if form == 0 else f"<{'/' * (form == 3)}{tag}> w{number}w "
        for number, (tag, form) in enumerate(soup)
    )
    words = set(re.findall(r"w\d+w", html))
    assert set(re.findall(r"w\d+w", converted(html, whole_page=True).markdown)) == words
    main = converted(html)
    assert set(re.findall(r"w\d+w", main.markdown)) == words or main.is_pruned
