import json

import pytest

from tests.reader.support import SITE, URL, converted

NEWS = '<meta property="og:type" content="article">'
MENU = "".join(f'<li><a href="/section/{n}">MENU section {n}</a>' for n in range(12))


def paragraphs(count, word="story"):
    sentence = "tells how the ferry crosses the river each morning, whatever the weather."
    return "".join(f"<p>Part {n} of the {word} {sentence}</p>" for n in range(count))


def cards(count):
    return "".join(
        f'<div class="card"><img src="/{n}.png" alt="Photo {n}">'
        f'<h3><a href="/item/{n}">The title of item number {n}, which is a boat</a></h3>'
        f"<p>A summary of item {n}, long enough for it to pass for a whole paragraph.</p></div>"
        for n in range(count)
    )


def site(content, head="", title="Ferry times | The Pier"):
    return (
        f"<html><head><title>{title}</title>{head}</head><body>"
        f'<header><a href="/">MENU home</a><nav><ul>{MENU}</ul></nav></header>{content}'
        "<footer><p>FOOTER All rights are reserved by the company that runs the pier.</p></footer>"
    )


def test_an_article_comes_without_its_frame_and_says_how_to_get_it():
    html = site(f"<article><h1>Ferry times</h1>{paragraphs(5)}</article>")
    main, whole = converted(html), converted(html, whole_page=True)
    assert main.markdown.startswith("# Ferry times\n\nPart 0")
    assert main.markdown.endswith("whatever the weather.")
    assert (main.is_pruned, main.notes) == (True, ())
    assert main.for_model().endswith("use whole_page=True.")
    assert "MENU" in whole.markdown
    assert "FOOTER" in whole.markdown
    assert "whole_page" not in whole.for_model()


def test_a_page_with_nothing_to_prune_says_nothing_of_it():
    document = converted(f"<h1>Ferry times</h1>{paragraphs(5)}")
    assert (document.is_pruned, document.markdown.count("Part")) == (False, 5)


def test_a_page_that_is_all_menu_is_kept():
    assert converted(f"<nav><ul>{MENU}</ul></nav>").markdown.count("MENU") == 12


def test_hidden_text_is_reported_from_the_pruned_parts_too():
    html = site(f"<main>{paragraphs(5)}</main><aside><p hidden>SECRET</p></aside>")
    assert converted(html).hidden == converted(html, whole_page=True).hidden == ("SECRET",)


@pytest.mark.parametrize(
    "extra",
    [
        '<div class="share-buttons">EXTRA</div>',
        '<div class="adSlot">EXTRA</div>',
        '<div role="dialog">EXTRA</div>',
        '<p class="byline">EXTRA</p>',
        '<span class="sr-only">EXTRA</span>',
        "<figure><figcaption>EXTRA</figcaption></figure>",
        f'<section id="x" class="comments">{paragraphs(9, "EXTRA")}</section>',
        '<p><a href="/other">EXTRA: the long title of another article</a></p>',
        f"<div><h2>Related articles</h2>{cards(2).replace('item', 'EXTRA')}</div>",
        f"<div>{cards(3).replace('item', 'EXTRA')}</div>",
    ],
)
def test_what_is_round_an_article_is_left_out(extra):
    markdown = converted(site(f"<div>{paragraphs(12)}{extra}{paragraphs(12)}</div>", NEWS)).markdown
    assert "EXTRA" not in markdown
    assert markdown.count("of the story") == 24


@pytest.mark.parametrize("head", ["", NEWS])
@pytest.mark.parametrize(
    "content",
    [
        "<p>KEPT.</p>",
        "<ul><li>KEPT<li>b</ul>",
        '<p>It was <span class="date">KEPT</span> when the first boat left.',
        '<table><tr><th>a<th>b<tr class="player"><td class="date">KEPT<td class="share">2</table>',
        '<table><tr><td><a href="/a">KEPT</a><td><a href="/b">b</a><tr><td><td></table>',
        '<pre><span class="comment">KEPT</span></pre>',
        '<div class="sidebar"><pre>KEPT</pre></div>',
        '<aside class="footnote">KEPT</aside>',
        '<section id="cookies"><h2>KEPT</h2></section>',
        '<div class="social-embed"><blockquote>KEPT</blockquote></div>',
        '<div class="has-sidebar css-1ad4f tag-social row--ads">KEPT</div>',
        "<blockquote>a<footer>KEPT</footer></blockquote>",
        '<h2><a href="#k">KEPT, a heading that is a link to its own section</a></h2>',
        '<img src="/a.png" alt="KEPT">',
    ],
)
def test_look_alikes_in_the_text_stay(content, head):
    html = site(f"<main>{paragraphs(4)}{content}{paragraphs(4)}</main>", head)
    assert "KEPT" in converted(html).markdown


@pytest.mark.parametrize("wrapper", ["form", "aside", 'div class="sidebar-layout"', "div id=nav"])
def test_content_stays_whatever_its_wrapper_is_called(wrapper):
    markdown = converted(site(f"<{wrapper}><h1>Ferry times</h1>{paragraphs(9)}</div>")).markdown
    assert markdown.count("Part") == 9
    assert "MENU" not in markdown


@pytest.mark.parametrize("tag", ["main", "div"])
def test_the_lead_and_the_code_outside_the_text_stay(tag):
    lead = f"<h1>Ferry times</h1>{paragraphs(1, 'LEAD')}"
    html = site(f"<{tag}>{lead}<div>{paragraphs(30)}</div></{tag}>", NEWS)
    assert "LEAD" in converted(html).markdown
    html = site(f"<{tag}><div>{paragraphs(30)}</div><div><pre>CODE</pre></div></{tag}>", NEWS)
    assert "CODE" in converted(html).markdown


@pytest.mark.parametrize("kind", ["", "DiscussionForumPosting"])
def test_the_replies_in_a_thread_are_its_content(kind):
    head = f'<script type="application/ld+json">{json.dumps({"@type": kind})}</script>'
    replies = "".join(f'<div class="comment">{paragraphs(1, f"reply{n}")}</div>' for n in range(9))
    markdown = converted(site(f"<h1>Ferry times</h1>{paragraphs(4)}{replies}", head)).markdown
    assert (markdown.count("story"), markdown.count("reply")) == (4, 9)


def test_a_listing_keeps_each_item_once_with_its_link():
    markdown = converted(site(f"<main><h1>Boats</h1>{cards(8)}{cards(2)}</main>")).markdown
    assert markdown.count("A summary") == markdown.count(f"({SITE}/item/") == 8
    assert "Photo" not in markdown


def test_cards_keep_their_headers():
    price = "<div><span>$29.00</span></div>"
    items = "".join(f"<div><header>Boat {n}</header>{price}</div>" for n in range(3))
    markdown = converted(site(f"<header>MENU</header>{items}")).markdown
    assert markdown.split("\n\n") == ["Boat 0", "$29.00", "Boat 1", "$29.00", "Boat 2", "$29.00"]


def test_a_short_paragraph_with_a_link_stays_beside_a_long_one():
    last = '<div><p>See <a href="/a">the timetable for winter</a>.</p></div>'
    assert "timetable" in converted(site(f"<div>{paragraphs(9)}</div>{last}")).markdown


def test_an_index_keeps_the_same_lines_under_each_entry():
    lines = "".join(f'<li><a href="/{n}">(an attribute of class number {n})</a>' for n in range(4))
    entries = f"<ul><li>min<ul>{lines}</ul><li>max<ul>{lines}</ul></ul>"
    assert converted(site(f"<main>{entries}</main>")).markdown.count("attribute") == 8


def test_a_page_of_services_that_calls_itself_an_article_keeps_its_cards():
    html = site(f"<main>{paragraphs(9)}<div>{cards(4)}</div>{paragraphs(3)}</main>", NEWS)
    assert converted(html).markdown.count("A summary") == 4


def test_a_listing_headed_latest_news_is_no_extra():
    html = site(f"<main>{paragraphs(5)}<div><h2>Latest news</h2>{cards(4)}</div></main>")
    assert converted(html).markdown.count("A summary") == 4


def test_a_product_keeps_its_price():
    offer = "<h1>Kettle</h1><div><span>$29.00</span></div><ul><li>Steel<li>2 litres</ul>"
    head = '<meta property="og:type" content="product">'
    markdown = converted(site(f"<main>{offer}<div>{paragraphs(9)}</div></main>", head)).markdown
    assert markdown.startswith("# Kettle\n\n$29.00\n\n- Steel\n- 2 litres")


def test_a_chinese_article_is_found():
    text = "<p>渡轮每天早上九点从码头出发请提前购票并在开船前十分钟到达码头等候上船。</p>" * 9
    markdown = converted(site(f"<div><ul>{MENU}</ul></div><div>{text}</div>")).markdown
    assert (markdown.count("渡轮"), markdown.count("MENU")) == (9, 0)


@pytest.mark.parametrize(
    ("html", "markdown"),
    [
        ('<h2>Title<a href="#title">¶</a></h2>', "## Title"),
        (f'<a href="#a">one</a> <a href="{URL}#b">two</a> <a href="#n">1</a>', "one two 1"),
        ("<a href=/a></a><a href=/a>one</a> <a href=/a>two</a>", f"[one]({SITE}/a) two"),
        ("<a href=/a#x>a</a> <a href=/a#y>b</a>", f"[a]({SITE}/a#x) [b]({SITE}/a#y)"),
        ('<a href="#/users">route</a>', f"[route]({URL}#/users)"),
        ('<pre><a href="#l">#</a> a</pre>', "```\n# a\n```"),
    ],
)
def test_link_targets_are_spent_sparingly(html, markdown):
    assert converted(html).markdown == markdown


def test_the_whole_page_keeps_every_link():
    html = "<a href=/a>one</a> <a href=/a>two</a> <a href=#b>¶</a>"
    assert converted(html, whole_page=True).markdown.count("](") == 3


@pytest.mark.parametrize(
    ("parts", "markdown"),
    [(("Acme", "Kettle"), "Acme Kettle"), (("os.", "Path"), "os.Path"), (("ke", "tt"), "kett")],
)
def test_labels_that_a_linked_sheet_sets_apart_do_not_run_together(parts, markdown):
    spans = "".join(f'<span class="c">{part}</span>' for part in parts)
    assert converted(f'<link rel="stylesheet" href="/a.css"><div>{spans}').markdown == markdown


@pytest.mark.parametrize(
    ("title", "rest", "expected"),
    [
        ("Ferry times | The Pier", "", "Ferry times"),
        ("Ferry times - News - The Pier", "<h1>Ferry Times</h1>", "Ferry times"),
        ("Pier :: Ferry times", "<h1>Ferry times</h1>", "Ferry times"),
        ("Ferry times - Daily", '<meta property="og:site_name" content="Daily">', "Ferry times"),
        ("Ferry times - Site", "<h1>Site</h1>", "Ferry times"),
        ("os — Interfaces — Python 3", "<h1>os — Interfaces</h1>", "os — Interfaces"),
        (
            "Notes on ferries - The Pier manual",
            "<h1><a href=/>The Pier manual</a></h1><h1>Notes on ferries</h1>",
            "Notes on ferries",
        ),
        ("Dover - Calais", "", "Dover - Calais"),
        ("Ferries - it", "", "Ferries - it"),
        ("Dover | Calais", "<h1>Dover | Calais</h1>", "Dover | Calais"),
    ],
)
def test_the_title_is_the_article_s(title, rest, expected):
    html = f"<title>{title}</title>{rest}<p>Text"
    assert converted(html).title == expected
    assert converted(html, whole_page=True).title == title


def test_asterisks_are_escaped_outside_code():
    markdown = converted("<p>f(*args, <em>**kw</em>) <code>*a</code></p><pre>*b</pre>").markdown
    assert markdown == "f(\\*args, *\\*\\*kw*) `*a`\n\n```\n*b\n```"
