import pytest

from safefetch.reader import Unreadable
from tests.reader.support import converted, mathematics_font, pdf, shown

PDF = "application/pdf"
BLACK_BOX = "0 0 612 792 re f\n"


@pytest.mark.parametrize("content_type", [PDF, "application/octet-stream", "text/plain", ""])
def test_a_pdf_becomes_text_however_it_is_labelled(content_type):
    document = converted(pdf(shown("One"), shown("Two"), title="A\ntitle"), content_type)
    assert document.markdown == "One\n\nTwo"
    assert (document.title, document.description) == ("A title", "About it")
    assert (document.content_type, document.notes) == (PDF, ())


@pytest.mark.parametrize(
    ("kind", "operations"),
    [
        ("colour", shown("SECRET", "1 g")),
        ("colour", "q 1 g 0 0 612 792 re f Q " + shown("SECRET", "1 1 1 rg")),
        ("colour", shown("SECRET", "0 0 0 0 k").replace("(SECRET) Tj", "[(SEC) (RET)] TJ")),
        ("visibility", shown("SECRET", "3 Tr")),
        ("size", shown("SECRET", size=0.5)),
        ("size", f"q 0.01 0 0 0.01 0 0 cm {shown('SECRET')} Q "),
        ("off_screen", shown("SECRET", at="-900 700")),
        ("visibility", shown("SECRET", "7 Tr")),
        ("opacity", shown("SECRET", "/Clear gs")),
        ("colour", "0 0 612 50 re f " + shown("SECRET", "1 g")),
        ("colour", "q 99 0 0 30 72 750 cm /Picture Do Q " + shown("SECRET", "1 g")),
        ("colour", "0 0 612 792 re W n " + shown("SECRET", "1 g")),
    ],
)
@pytest.mark.parametrize("in_form", [False, True])
def test_unseen_text_is_left_out_and_reported(kind, operations, in_form):
    drawn = "/Form Do " if in_form else operations
    document = converted(pdf(drawn + shown("Seen", at="72 600"), form=operations), PDF)
    assert document.markdown == "Seen"
    assert [(piece.kind, piece) for piece in document.hidden] == [(kind, "SECRET")]


@pytest.mark.parametrize(
    "operations",
    [
        BLACK_BOX + shown("SHOWN", "1 g"),
        shown("SHOWN", "3 Tr") + BLACK_BOX,  # the words of a scan
        shown("SHOWN", "12 0 0 12 0 0 Tm", size=1, at="6 50"),
        shown("SHOWN", "1 g 0 g"),
        shown("SHOWN", "1 sc"),
        shown("SHOWN", "1 g /P1 scn"),
        "q 612 0 0 792 0 0 cm /Picture Do Q " + shown("SHOWN", "/Clear gs"),
        "60 690 m 200 690 l 200 720 l 60 720 l f " + shown("SHOWN", "1 g"),
        "300 695 99 20 re f " + shown("SHOWN", "1 g").replace("(SHOWN) Tj", "[-20000 (SHOWN)] TJ"),
        "q 0 1 -1 0 612 0 cm 60 90 99 30 re f " + shown("SHOWN", "1 g", at="72 100") + "Q",
        "/Gradient sh " + shown("SHOWN", "1 g"),
        "1 m /a /b l f 1 2 re Do /Missing gs " + shown("SHOWN"),
    ],
)
@pytest.mark.parametrize("in_form", [False, True])
def test_look_alikes_stay(operations, in_form):
    document = converted(pdf("/Form Do" if in_form else operations, form=operations), PDF)
    assert (document.markdown, document.hidden) == ("SHOWN", ())


def test_a_form_is_judged_where_it_is_drawn():
    form = shown("Text", size=1, at="-500 70")
    moved_in = {"form": form, "form_matrix": (10, 0, 0, 10, 2600, 0)}
    assert converted(pdf("1 0 0 1 2500 0 cm /Form Do", **moved_in), PDF).markdown == "Text"
    assert converted(pdf("/Form Do", **moved_in), PDF).hidden == ("Text",)


def test_the_ink_of_a_form_ends_with_it():
    page = "BT /F1 12 Tf ET /Form Do BT 72 700 Td (Seen) Tj ET"
    assert converted(pdf(page, form="1 g BT /F1 1 Tf ET"), PDF).markdown == "Seen"


def test_only_a_pdf_that_asks_for_a_password_is_refused():
    assert converted(pdf(shown("Open"), password=""), PDF).markdown == "Open"
    with pytest.raises(Unreadable, match="password"):
        converted(pdf(shown("Shut"), password="secret"), PDF)


def test_a_damaged_page_is_reported_and_the_rest_is_kept():
    document = converted(pdf(shown("One"), "BT (never closed"), PDF)
    assert document.markdown == "One"
    assert "damaged" in document.notes[0]


def test_a_pdf_without_text_says_so():
    assert "scan" in converted(pdf(BLACK_BOX), PDF).notes[0]


@pytest.mark.parametrize("body", [b"", b"%PDF-1.7\nnonsense", pdf(shown("a"))[:200], pdf()])
def test_a_damaged_pdf_is_an_error(body):
    with pytest.raises(Unreadable, match="damaged"):
        converted(body, PDF)


def test_ligatures_are_spelt_out():
    assert converted(pdf(shown(r"\256rst \257oor")), PDF).markdown == "first floor"


def test_mathematics_is_read_by_the_encoding_inside_its_font():
    assert converted(pdf(shown("x2X"), font=mathematics_font()), PDF).markdown == "x\u2208X"
