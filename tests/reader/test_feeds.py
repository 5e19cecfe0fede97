from html import escape

import pytest

from tests.reader.support import SITE, converted

RSS_TYPE = "application/rss+xml"


def rss(*items):
    entries = "".join(f"<item>{item}</item>" for item in items)
    return (
        '<?xml version="1.0"?><rss version="2.0" '
        'xmlns:content="http://purl.org/rss/1.0/modules/content/">'
        f"<channel><title>Pier &amp; boats</title>{entries}</channel></rss>"
    )


def described(html):
    return f"<title>T</title><description>{escape(html)}</description>"


@pytest.mark.parametrize("label", [RSS_TYPE, "text/xml", "text/html", "application/octet-stream"])
def test_a_feed_gives_its_entries_under_any_label(label):
    facts = '<link>/a</link><pubDate>1 May 2026</pubDate><enclosure url="/a.mp3"/>'
    document = converted(rss(described("<p>One <b>two</b>") + facts), label)
    assert (document.title, document.content_type) == ("Pier & boats", RSS_TYPE)
    assert document.markdown == (
        f"# Pier & boats\n\n## [T]({SITE}/a)\n\n1 May 2026 · [Attachment]({SITE}/a.mp3)\n\n"
        "One **two**"
    )


def test_atom_text_stays_text():
    entry = '<entry><title>a &lt;b&gt; c</title><content type="text">d &lt;i&gt;</content></entry>'
    atom = f'<feed xmlns="http://www.w3.org/2005/Atom">{entry}</feed>'
    assert converted(atom, "application/atom+xml").markdown == "## a \\<b> c\n\nd \\<i>"


def test_the_full_text_of_an_entry_is_in_the_whole_page():
    feed = rss(described("Short") + "<content:encoded>The full text</content:encoded>")
    main, whole = converted(feed, RSS_TYPE), converted(feed, RSS_TYPE, whole_page=True)
    assert (main.markdown.splitlines()[-1], main.is_pruned) == ("Short", True)
    assert (whole.markdown.splitlines()[-1], whole.is_pruned) == ("The full text", False)


def test_hidden_text_and_images_do_not_reach_the_model_and_entries_do_not_hide_each_other():
    first = described('<img src="/t.gif" alt="x"><style>p{opacity:0}</style><div hidden>SECRET')
    title = f"<title>{escape('A<span style=display:none>SECRET</span>')}</title>"
    document = converted(rss(first, described("<p>SHOWN"), title), RSS_TYPE)
    assert "SHOWN" in document.markdown
    assert "SECRET" not in document.for_model()
    assert "t.gif" not in document.for_model()
    assert document.hidden == ("SECRET", "SECRET")


def test_a_cut_feed_gives_what_it_has_and_says_so():
    document = converted(rss(described("First"), described("Second"))[:-60], RSS_TYPE)
    assert "First" in document.markdown
    assert "not valid XML" in document.notes[0]


def test_entities_read_no_file(tmp_path):
    (secret := tmp_path / "secret").write_text("SECRET")
    doctype = f'<!DOCTYPE rss [<!ENTITY x SYSTEM "{secret.as_uri()}">]>'
    feed = rss("<title>T&x;</title>").replace("?>", f"?>{doctype}")
    document = converted(feed, RSS_TYPE)
    assert document.title == "Pier & boats"
    assert "SECRET" not in document.for_model()


def test_other_xml_stays_as_it_is():
    assert converted("<feed><hay/></feed>", "text/xml").markdown == "<feed><hay/></feed>"
