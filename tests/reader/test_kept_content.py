"""Content that is not prose, or that has the name of something else, is not pruned."""

import re

import pytest

from tests.reader.support import converted
from tests.reader.test_main_content import NEWS, paragraphs, site

STORY = f"<div class=story>{paragraphs(10)}</div>"


def repeated(html, count=4):
    return "".join(html.format(n=n) for n in range(count))


ITEMS = f"<ul>{repeated('<li>2 cups of KEEP{n}')}</ul>"
CONTENT = {
    "recipe card": f"{STORY}<div class=card><p class=meta>KEEPtime</p>{ITEMS}</div>",
    "column of ingredients": f"<div class=row><div class=col>{ITEMS}</div>{STORY}</div>",
    "box of facts": f"<article><aside><h2>KEEPtitle</h2>{ITEMS}</aside>{STORY}</article>",
    "terms": f"<div><dl>{repeated('<dt>KEEP{n}<dd>1')}</dl></div>{STORY}",
    "verse": f"{STORY}<div>{repeated('<div>A line of KEEP{n}</div>')}</div>",
    "short answers": STORY + repeated("<div class=answer><p>Use KEEP{n}.</p></div>"),
    "changelog": STORY
    + repeated(
        "<div><h2><a href=/v/{n}>Version KEEP{n}.0.0, of 1 January 2020</a></h2>"
        "<ul><li>Fix KEEPfix{n}</ul></div>"
    ),
    "sources": paragraphs(10)
    + f"<h2>Sources</h2><ol>{repeated('<li><a href=/{n}>KEEP{n}, a paper on ferries</a>')}</ol>",
    "restaurant's menu": STORY
    + f"<div id=menu>{repeated('<div class=menu-item><h3>KEEP{n}</h3>$9</div>')}</div>",
    "functions": STORY
    + "".join(
        f"<div id={name}><h3>{name}</h3><div class=signature>KEEP{name}(a)</div></div>"
        for name in ("cookies", "filter", "login")
    ),
    "warning above": f"<div class='banner warning'>KEEPwarning</div>{STORY}",
    "correction": f"<article>{STORY}<footer><p>KEEPcorrection: an earlier version of this story "
    "gave the wrong name for the pilot.</p></footer></article>",
    "warning": f"<div>{paragraphs(10)}<div class='banner warning'>KEEPwarning</div></div>",
}


@pytest.mark.parametrize("head", ["", NEWS], ids=["undeclared", "article"])
@pytest.mark.parametrize("content", CONTENT.values(), ids=CONTENT)
def test_content_beside_the_prose_is_kept_in_order(content, head):
    markdown = converted(site(f"<main><h1>Ferry times</h1>{content}</main>", head)).markdown
    assert re.findall(r"KEEP\w+", markdown) == re.findall(r"KEEP\w+", content)
    assert markdown.count("Part") == 10
    assert "MENU" not in markdown


def test_what_lies_beside_an_article_is_still_pruned():
    beside = (
        f"<div>{repeated('<p><a href=/{n}>DROP another story</a></p>')}</div>"
        f"<div>{ITEMS}<div class=share><a href=/share>DROP</a></div><p hidden>DROP</p></div>"
    )
    markdown = converted(site(f"<main><h1>Ferry times</h1>{STORY}{beside}</main>", NEWS)).markdown
    assert ("KEEP3" in markdown, "DROP" in markdown) == (True, False)


@pytest.mark.parametrize(("headline", "is_kept"), [("Ferry reviews", True), ("Ferry", False)])
def test_a_name_that_is_in_the_headline_is_the_subject(headline, is_kept):
    html = site(f"<main><h1>{headline}</h1>{STORY}<div class=reviews>KEEP</div></main>")
    assert ("KEEP" in converted(html).markdown) == is_kept


def test_the_dates_of_records_are_kept():
    records = repeated("<p class=date><a href=/{n}>KEEP{n}</a></p>" + paragraphs(3))
    assert converted(site(f"<main>{records}</main>")).markdown.count("KEEP") == 4


def test_a_link_that_is_repeated_keeps_its_text():
    functions = repeated("<dt><span><a href=#Boat>Boat</a></span> <span>make{n}()</span><dd>Makes.")
    assert converted(site(f"<main><dl>{functions}</dl></main>")).markdown.count("Boat") == 4


def test_a_thread_loses_the_counters_and_signatures_round_its_posts():
    head = '<script type="application/ld+json">{"@type": "DiscussionForumPosting"}</script>'
    posts = repeated(
        "<div><b>KEEP{n}</b><div class=user-stats>DROP posts</div>"
        + paragraphs(1)
        + "<div class=signature>DROP</div><div class=reactions>DROP likes</div></div>"
    )
    markdown = converted(site(f"<main>{posts}</main>", head)).markdown
    assert (markdown.count("KEEP"), markdown.count("DROP")) == (4, 0)


@pytest.mark.parametrize("whole_page", [False, True])
@pytest.mark.parametrize(
    ("attributes", "is_shown"),
    [("", True), ("hidden", False), ("style=opacity:0", False), ("disabled", False)],
)
def test_an_icon_in_a_heading_opens_its_panel_if_it_is_seen(attributes, is_shown, whole_page):
    html = (
        f"{STORY}<h3>Why? <button aria-controls=a {attributes}><svg></svg></button></h3>"
        "<div id=a hidden>ANSWER <i hidden>SECRET</i></div>"
    )
    markdown = converted(html, whole_page=whole_page).markdown
    assert ("ANSWER" in markdown, "SECRET" in markdown) == (is_shown, False)
