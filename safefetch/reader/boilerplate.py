"""What an element's tag, role and class names say that it is for."""

from __future__ import annotations

import re
from enum import IntEnum, auto
from functools import lru_cache

from safefetch.reader.tags import HEADINGS, names
from safefetch.reader.tree import Element


class Purpose(IntEnum):
    """What a part of a page is, when it is not plainly content. The surest come first."""

    SCREEN_READER = auto()  # a label that a linked style sheet hides
    FRAME = auto()  # the site's own: menus, footers, dialogs
    EXTRA = auto()  # beside the content: sharing, filters, related pages
    SMALL_EXTRA = auto()  # an advert; with much text, it is content that makes room for one
    COMMENTS = auto()  # the content of a forum, and no part of an article
    ARTICLE_EXTRA = auto()  # round an article's text, though on other pages it may be the content
    POST_EXTRA = auto()  # round each post of a thread, though a manual has a "signature" too


_BY_TAG = {
    **dict.fromkeys(names("dialog footer nav search"), Purpose.FRAME),
    **dict.fromkeys(names("aside select"), Purpose.EXTRA),
    **dict.fromkeys(names("button fieldset figcaption form header"), Purpose.ARTICLE_EXTRA),
}
TAGS_WITH_A_PURPOSE = frozenset(_BY_TAG)
_BY_ROLE = {
    **dict.fromkeys(
        names("alertdialog banner contentinfo dialog menu menubar navigation search toolbar"),
        Purpose.FRAME,
    ),
    **dict.fromkeys(names("complementary tooltip"), Purpose.EXTRA),
}
_WORDS = {
    Purpose.FRAME: names(
        "breadcrumb breadcrumbs consent cookie cookies copyright footer gdpr masthead megamenu "
        "menu minicart modal nav navbar navbox navigation offcanvas popup sidenav skip submenu "
        "subnav toolbar topbar topnav"
    ),
    Purpose.EXTRA: names(
        "crosssell dropdown facet facets feedback filters login newsletter nocontent noprint "
        "outbrain pager pagination recirc recommendations recommended related "
        "relatedposts reviews share sharedaddy sharing sidebar signup social subscribe "
        "taboola toc upsell"
    ),
    Purpose.POST_EXTRA: names(
        "actions buttons controls extras likes postprofile reaction reactions signature stats"
    ),
    Purpose.SMALL_EXTRA: names(
        "ad ads adsense advert advertisement advertising adverts dfp filter sponsor sponsored"
    ),
    Purpose.COMMENTS: names("comment commentlist comments disqus replies respond"),
    Purpose.ARTICLE_EXTRA: names(
        "author banner bio byline caption carousel categories credit credits cta date dateline "
        "disclaimer gallery labels latest meta metadata more player popular print promo rating "
        "recent slideshow subscription tag tags timestamp tools trending widget"
    ),
}
_BY_WORD = {word: purpose for purpose, words in _WORDS.items() for word in words}
# A class that tells of an element's state, topic or style: "has-sidebar", "tag-social-media".
_DESCRIPTIVE = re.compile(
    r"(?:^|[-_])(?:from|has|is|no|non|with|without)[-_]|[\[:]|embed|[cC]ard[-_]*[fF]ooter"
    r"|^(?:author|category|product_cat|product_tag|tag|topic)-(?!bio|box|cloud|info|links|list)"
)
_FOR_SCREEN_READERS = re.compile(
    r"(?:^|[\s_-])(?:sr-?only|screen-?reader(?:-text|-only)?|visually-?hidden|a-offscreen)(?!\S)",
    re.IGNORECASE,
)
_TELLING_WORDS = _BY_WORD.keys() | names(
    "hidden offscreen only reader screenreader sronly visuallyhidden"
)
_ANY_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NOTE = re.compile("admonition|callout|caution|citation|note|warning")
_WARNING = re.compile("caution|danger|deprecat|warning")
_QUOTATIONS = ("blockquote", "figure")  # their footer names the source
_PIECE = re.compile(r"(?<![A-Za-z0-9])[A-Za-z]++(?=[0-9]*+(?![A-Za-z]))")  # "3ad9f" is a hash
_CAMEL_WORD = re.compile(r"\b[A-Z]?[a-z]+|[A-Z][a-z]{2,}|\b[A-Z]+\b")
_OTHER_PAGES = re.compile(
    r"(?:you (?:may|might)(?: also)? (?:like|enjoy|be interested)|recently viewed|read next"
    r"|(?:related|similar|recommended|popular|latest|recent|more) "
    r"(?:articles|items|news|posts|products|stories|threads|topics)"
    r"|most (?:popular|read)|recommended for you"
    r"|(?:customers|people) (?:also|who)|frequently bought|share this|leave a (?:comment|reply)"
    r"|(?:sign up|subscribe) (?:for|to) our)",
    re.IGNORECASE,
)
# Their ids are made from the author's words, so that links can point to them.
_NAMED_FOR_TOPIC = HEADINGS | {"a", "dt"}
_MOST_CHOICES = 8  # a few are a product's sizes; more are countries or months
_LONGEST_NAMES = 500  # characters


def purpose_by_markup(element: Element) -> Purpose | None:
    """What its role or its tag declares it to be."""
    if "role" in element.attributes:
        role = element.keyword("role")
        if role in _BY_ROLE:
            return _BY_ROLE[role]
        if role == "note" or role.startswith("doc-"):  # footnotes and the like
            return None
    if element.tag not in _BY_TAG:
        return None
    if element.tag == "aside" and _NOTE.search(element.get("class")):
        return None
    if element.tag == "select" and element.end - element.index <= _MOST_CHOICES:
        return None
    if element.tag == "footer" and element.parent and element.parent.tag in _QUOTATIONS:
        return None
    if element.tag == "button" and _is_a_title(element):
        return None
    return _BY_TAG.get(element.tag)


def _is_a_title(button: Element) -> bool:
    """Whether it names a tab or a fold, such as a question whose answer it opens."""
    if button.parent and button.parent.tag in HEADINGS:
        return True
    is_opener = "aria-controls" in button.attributes or "aria-expanded" in button.attributes
    return is_opener and "aria-haspopup" not in button.attributes


def purpose_by_name(element: Element) -> Purpose | None:
    """What its classes and its id suggest that it is."""
    classes, name = element.attributes.get("class"), element.attributes.get("id")
    by_class = _purpose_of_classes(classes[:_LONGEST_NAMES]) if classes else None
    by_id = _purpose_of_name(name[:_LONGEST_NAMES]) if name else None
    if not (by_class or by_id):
        return None
    if by_class is Purpose.ARTICLE_EXTRA and is_warning(element):
        return None
    if by_id is None or _is_named_for_topic(element):
        return by_class
    return min(by_id, by_class or by_id)


def is_warning(element: Element) -> bool:
    """Whether its class names a notice that the reader must not miss."""
    return bool(_WARNING.search(element.get("class")))


def is_named_after(element: Element, headline: str) -> bool:
    """Whether a suspect word of its name is in `headline`, as "reviews" is on a page of them."""
    name = f"{element.get('class')} {element.get('id')}"[:_LONGEST_NAMES].lower()
    return any(word in _BY_WORD and word in name for word in headline.lower().split())


def _is_named_for_topic(element: Element) -> bool:
    """Whether its id repeats its heading, as that of a manual's section on "Cookies" does."""
    if element.tag in _NAMED_FOR_TOPIC:
        return True
    if element.tag != "section" and "section" not in element.classes():
        return False
    return any(child.tag in HEADINGS for child in element.child_elements()[:4])


@lru_cache(4_096)
def _purpose_of_classes(classes: str) -> Purpose | None:
    return min(filter(None, map(_purpose_of_name, classes.split())), default=None)


@lru_cache(4_096)
def _purpose_of_name(name: str) -> Purpose | None:
    if _TELLING_WORDS.isdisjoint(" ".join(_ANY_WORD.findall(name)).lower().split()):
        return None  # as for most names
    # After "--" comes a variant of the thing that is named before it.
    words = " ".join(_PIECE.findall(name.partition("--")[0]))
    purpose = min(
        filter(None, map(_BY_WORD.get, map(str.lower, _CAMEL_WORD.findall(words)))), default=None
    )
    if purpose and _DESCRIPTIVE.search(name):
        return None
    return Purpose.SCREEN_READER if _FOR_SCREEN_READERS.search(name) else purpose


def announces_other_pages(heading: str) -> bool:
    """Whether a heading is one such as "You may also like". Only English ones are known."""
    return bool(_OTHER_PAGES.match(heading))
