"""What is left out from inside the main content: pictures, copies and links to other pages."""

from __future__ import annotations

from collections.abc import Iterator

from safefetch.reader.boilerplate import announces_other_pages
from safefetch.reader.prose import Blocks
from safefetch.reader.tags import HEADINGS, names
from safefetch.reader.text_amounts import Totals
from safefetch.reader.tree import Element

# In characters other than white space.
_SHORTEST_LINKED_TITLE = 25
_SHORTEST_COPY, _LONGEST_COPY = 80, 1_500

_LARGEST_BOX = 0.25  # of an article's prose, for a box of related ones
_A_FEW = 10  # elements
_MANY = 4  # pictures or buttons

_GROUPS = names("article div li section")
_LINK_HOLDERS = names("div h2 h3 h4 h5 h6 ol p section ul")


def link_blocks(blocks: Blocks, article: Element, prose: Totals) -> Iterator[Element]:
    """The links before and after an article's text, and the titles of other articles within it."""
    inside = blocks.inside(article)
    paragraphs = [each.index for each in inside if prose.own[each.index]] or [article.index]
    linked = blocks.amounts.linked
    for element in inside[1:]:
        if element.tag not in _LINK_HOLDERS or not linked[element]:
            continue
        if element.tag in _GROUPS and prose[element] < _LARGEST_BOX * prose[article]:
            heading = blocks.opening_heading(element)
            if heading and announces_other_pages(blocks.text_of(heading)):
                yield element
        if not blocks.is_mostly_links(element):
            continue
        if prose[element] or blocks.verbatim[element] or element in blocks.inseparable:
            continue
        if _is_part_of_a_section(blocks, element):
            continue
        if paragraphs[0] < element.index < paragraphs[-1]:
            is_titles = linked[element] >= _SHORTEST_LINKED_TITLE * blocks.link_count[element]
            if not is_titles or _is_a_title(blocks, element):
                continue
        yield element


def _is_part_of_a_section(blocks: Blocks, element: Element) -> bool:
    """Whether it is a list under the author's heading, such as "Sources", or a list's heading."""
    if element.tag in HEADINGS:
        return blocks.is_over_plain_list(element)
    if element.tag not in ("ol", "ul"):
        return blocks.is_title_and_list(element)
    heading = element.previous
    if heading is None or heading.tag not in HEADINGS:
        return bool(blocks.plain_lines[element])
    return not announces_other_pages(blocks.text_of(heading))


def _is_a_title(blocks: Blocks, element: Element) -> bool:
    """Whether its one link stays on the page, as that of a section or an accordion does."""
    if blocks.link_count[element] != 1:
        return False
    return any(each.get("href").startswith("#") for each in blocks.inside(element)[:_A_FEW])


def pictures(blocks: Blocks, container: Element, *, is_article: bool) -> list[Element]:
    """Those whose alt text adds nothing. One in a sentence or a cell may stand for a word."""
    found = [
        element
        for element in blocks.inside(container)
        if element.tag == "img"
        and element.parent
        and not (element.parent.has_text or element.parent.tag in ("td", "th"))
    ]
    if not is_article:  # on a page that is full of them, they repeat the titles beside them
        return found if len(found) >= _MANY else []
    first = {picture.get("alt"): picture for picture in reversed(found)}
    is_in_link = blocks.amounts.is_in_link
    return [each for each in found if is_in_link[each.index] or first[each.get("alt")] is not each]


def buttons(container: Element, extras: set[Element]) -> list[Element]:
    """The buttons of a page that is full of them. A lone one says what the page is for."""
    found = [each for each in extras if each.tag == "button" and container.holds(each)]
    return found if len(found) >= _MANY else []


def copies(blocks: Blocks, container: Element, seen: Totals) -> Iterator[Element]:
    """Later copies of a group of blocks, made for another screen size or for a carousel."""
    texts: set[str] = set()
    done = 0
    for element in blocks.inside(container):
        # Under another term or in another cell, the same words say something new.
        if element.tag in ("dl", "table"):
            done = max(done, element.end)
        if element.index < done or element.tag not in _GROUPS or element.has_text:
            continue
        if not _SHORTEST_COPY <= seen[element] <= _LONGEST_COPY or element in blocks.inseparable:
            continue
        is_outermost = element.parent and seen[element.parent] > seen[element]
        # Two products may well have the same list of features.
        is_own_text = blocks.prose[element] or blocks.amounts.linked[element]
        if is_outermost and is_own_text and not blocks.verbatim[element]:
            if (text := blocks.text_of(element)) and text in texts:
                done = element.end
                yield element
            texts.add(text)
