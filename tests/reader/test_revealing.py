"""Content that arrives hidden, and the notes on what is still missing."""

from functools import partial

import pytest

from tests.reader import support
from tests.reader.cases import FILLER

INSIDE = 'SHOWN<p hidden>SECRET</p><p style="color:white">SECRET</p>'
POST = f"<h2>A post</h2>{FILLER * 3}{INSIDE}"
SCRIPT = '<script src="/app.js"></script>'


@pytest.fixture(params=[False, True], ids=["main", "whole"])
def converted(request):
    return partial(support.converted, whole_page=request.param)


def slot(number, fallback="<p>Loading</p>"):
    return f'<!--$?--><template id="B:{number}"></template>{fallback}<!--/$-->'


def section(number, html):
    return (
        f'<div hidden id="S:{number}">{html}</div><script>$RC("B:{number}","S:{number}")</script>'
    )


@pytest.mark.parametrize(
    "html",
    [
        f"<style>html,body{{opacity:0}}</style>{POST}",
        f'<body hidden><div style="display:none"><div style="opacity:0">{POST}</div></div>',
        f"{FILLER}<noscript>{POST}</noscript>",
        FILLER + slot(0) + section(0, INSIDE),
        *(
            FILLER + panel.replace("{}", INSIDE)
            for panel in [
                "<button aria-controls='a b'>Q</button><div id=b hidden>{}</div>",
                "<div role=tab id=t>Q</div><div role=tabpanel aria-labelledby=t hidden>{}</div>",
                "<a data-toggle=tab href=#a>Q</a><div id=a style=display:none>{}</div>",
                "<p data-bs-toggle=collapse data-bs-target=#a>Q<div id=a hidden>{}</div>",
                "<h3><button aria-expanded=false>Q</button></h3><div hidden>{}</div>",
                "<a aria-controls=a>Q</a><div id=a style='max-height:0;overflow:hidden'>{}</div>",
                "<h3 class=accordion-title>Q</h3><div class=accordion-content hidden>{}</div>",
                "<button aria-controls=a>Q</button><div id=a hidden>"
                "<button aria-controls=b>R</button><div id=b hidden>{}</div></div>",
            ]
        ),
    ],
)
def test_what_a_person_gets_to_see_is_read_and_judged_inside(converted, html):
    document = converted(html)
    assert "SHOWN" in document.markdown
    assert "SECRET" not in document.markdown
    assert " ".join(document.hidden).count("SECRET") == 2


@pytest.mark.parametrize(
    "html",
    [
        "<button>Q</button><div id=a hidden>SECRET</div>",
        "<button aria-controls=a hidden>Q</button><div id=a hidden>SECRET</div>",
        "<button aria-controls=a style=font-size:0>Q</button><div id=a hidden>SECRET</div>",
        "<button aria-controls=a disabled>Q</button><div id=a hidden>SECRET</div>",
        "<a aria-controls=a></a><div id=a hidden>SECRET</div>",
        "<p aria-controls=a>Q</p><div id=a hidden>SECRET</div>",
        "<div id=a hidden><button aria-controls=a>Q</button>SECRET</div>",
        "<div role=tabpanel hidden>SECRET</div>",
        "<a href=#a>Q</a><div id=a hidden>SECRET</div>",
        "<button aria-controls=a>Q</button><div id=a hidden style=color:white>SECRET</div>",
        "<button aria-controls=a>Q</button><div hidden><div id=a>SECRET</div></div>",
        "<button aria-controls=a>Q</button><template id=a>SECRET</template>",
        "<button aria-controls=a>Q</button><noscript id=a>SECRET</noscript>",
        '<div hidden id="S:0">SECRET</div>',
        f"<div hidden>{slot(0)}</div>{section(0, 'SECRET')}",
        f"<noscript><p>{'SECRET ' * 30}</p></noscript>",
    ],
)
def test_what_nothing_visible_opens_stays_hidden(converted, html):
    assert "SECRET" not in converted(FILLER + html).markdown


def test_streamed_sections_replace_their_placeholders_in_order(converted):
    shell = f"<p>one</p>{slot(0, slot(9))}<p>five</p>"
    late = '<div hidden id="S:2"><p>four</p></div><script>$RS("S:2","P:2")</script>'
    first = section(0, f'<p>two</p>{slot(1)}<template id="P:2"></template>')
    markdown = converted(shell + first + late + section(1, "<p>three</p>")).markdown
    assert markdown.split() == ["one", "two", "three", "four", "five"]


def test_a_section_cannot_be_moved_into_itself(converted):
    assert converted(FILLER + section(0, f"{slot(0)}SECRET")).markdown == converted(FILLER).markdown


@pytest.mark.parametrize(
    ("html", "is_noted"),
    [
        (f"<app-root>Loading...</app-root>{SCRIPT}", True),
        (f"<p>Please enable JavaScript to use this site.</p>{SCRIPT}", True),
        (
            f"<nav><a href=/a>Home</a></nav><div id=root></div><footer>{FILLER}</footer>{SCRIPT}",
            True,
        ),
        (f"<div><a href=/a>Home</a> <a href=/b>Shop</a></div><div id=root></div>{SCRIPT}", True),
        (f"<p>The ferry leaves at nine.</p>{SCRIPT}", False),
        (f"{FILLER}<p>Loading...</p>{SCRIPT}", False),
        ("<p>Loading...</p>", False),
    ],
)
def test_a_script_shell_gets_a_note(converted, html, is_noted):
    assert ("JavaScript" in "".join(converted(html).notes)) == is_noted


def test_much_hidden_text_gets_a_note_and_a_closed_menu_does_not(converted):
    (note,) = converted(f"{FILLER}<div hidden>{FILLER * 3}</div>").notes
    assert note.startswith("About 1000 characters that the page hides")
    assert not converted(f"{FILLER}<div hidden>{'<a href=/a>Section</a>' * 200}</div>").notes
    assert not converted(f"{FILLER}<script>{'a' * 9000}</script><p hidden>Close</p>").notes
