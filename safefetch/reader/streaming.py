"""Putting the sections that React streams where its scripts would put them.

React sends a slow section after the rest of the page, in a hidden element, with a call that moves
it into a slot. It is moved here too, so that it is read in order and judged by its new ancestors.
"""

from __future__ import annotations

import re

from safefetch.reader.tree import Element, Elements, renumbered

# $RC and $RR take the slot and then the section; $RS takes them the other way round.
_MOVE = re.compile(r"""\$R([CRS])\(\s*["']([^"']{1,100})["']\s*,\s*["']([^"']{1,100})["']""")
_STARTS_BOUNDARY = {"$", "$?", "$!", "$~"}


def with_sections_in_place(elements: Elements) -> Elements:
    """The page as it is once every streamed section has replaced its placeholder."""
    slots = {e.get("id"): e for e in elements.tagged("template") if "id" in e.attributes}
    if not slots:
        return elements
    by_id = {element.get("id"): element for element in elements.by_attribute["id"]}
    sections: dict[Element, Element] = {}
    boundaries = set()
    for script in elements.tagged("script"):
        if script.keyword("type") not in ("", "module", "text/javascript"):
            continue
        for call, first, second in _MOVE.findall(script.own_text()):
            slot_id, section_id = (second, first) if call == "S" else (first, second)
            slot, section = slots.get(slot_id), by_id.get(section_id)
            if slot and section and slot.end <= section.index and slot not in sections:
                sections[slot] = by_id.pop(section_id)
                if call != "S":
                    boundaries.add(slot)
    if not sections:
        return elements
    for parent in dict.fromkeys(slot.parent for slot in sections):
        assert parent is not None
        parent.children = _without_placeholders(parent.children, boundaries)
    for slot, section in sections.items():
        slot.children, section.children = section.children, []
    return renumbered(elements[0], unwrap=sections.keys())


def _without_placeholders(
    children: list[Element | str], boundaries: set[Element]
) -> list[Element | str]:
    """Drop what stands in for a section: all from its slot to the comment that ends it."""
    kept: list[Element | str] = []
    dropped: list[Element | str] = []
    depth = 0
    for child in children:
        (dropped if depth else kept).append(child)
        if isinstance(child, str):
            continue
        if not depth:
            depth = int(child in boundaries)
        elif child.tag == "#comment":
            depth += (child.own_text() in _STARTS_BOUNDARY) - (child.own_text() == "/$")
            if not depth:
                dropped.clear()
    return kept + dropped  # with no such comment, it is not known to be a placeholder
