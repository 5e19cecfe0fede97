"""Tabs and accordions: hidden panels that a visible control opens, and so are content."""

from __future__ import annotations

import re
from collections.abc import Iterator

from safefetch.reader.tags import HEADINGS, names
from safefetch.reader.text_amounts import TextAmounts
from safefetch.reader.tree import Element, Elements
from safefetch.reader.visibility import Visibility

_TARGET_ATTRIBUTES = ("aria-controls", "data-bs-target", "data-target")
_TOGGLE_ATTRIBUTES = ("data-bs-toggle", "data-toggle")
_MARKS_OF_A_CONTROL = frozenset({*_TARGET_ATTRIBUTES, *_TOGGLE_ATTRIBUTES, "aria-expanded", "role"})
_CONTROL_TAGS = names("a button label summary")
_TOGGLES = names("collapse list pill tab")
_NOT_PANEL_ROLES = names("alertdialog dialog listbox menu navigation tooltip")
_ACCORDION_TITLE = re.compile(
    r"(?:accordion|collaps[ei]|faq|toggle)\S*?(?:button|head|question|title|toggle|trigger)", re.I
)
_ACCORDION_BODY = re.compile(
    r"(?:accordion|collaps[ei]|faq|toggle)\S*?(?:answer|body|collapse|content|panel)", re.I
)
_LONGEST_LABEL = 300  # characters


def openable_panels(
    elements: Elements, amounts: TextAmounts, visibility: Visibility
) -> set[Element]:
    """The elements with hidden text and no other, that a control with a visible label opens."""
    if not amounts.unseen[elements[0]]:
        return set()
    by_id = {each.get("id"): each for each in reversed(elements.by_attribute.get("id", ()))}
    pairs = [
        (element, panel)
        for element in elements.tagged(or_having=_MARKS_OF_A_CONTROL)
        if _is_control(element)
        for panel in _targets(element, by_id, elements)
    ]
    for panel in amounts.unseen.having_any(elements):
        if not amounts.seen[panel]:
            pairs += [(control, panel) for control in _controls(panel, by_id)]
    return {
        panel
        for control, panel in pairs
        if amounts.unseen[panel]
        and not amounts.seen[panel]
        and 0 < amounts.seen[_label(control, amounts, visibility)] <= _LONGEST_LABEL
        and _is_enabled(control)
        and panel.tag not in ("dialog", "nav")
        and panel.keyword("role") not in _NOT_PANEL_ROLES
    }


def _label(control: Element, amounts: TextAmounts, visibility: Visibility) -> Element:
    """The control itself, or the heading in which it is a visible icon."""
    title = control.parent
    is_icon = not (amounts.seen[control] or amounts.unseen[control])
    if is_icon and title and title.tag in HEADINGS | {"dt"}:
        return control if visibility.why_unseen(control) else title
    return control


def _is_control(element: Element) -> bool:
    return (
        element.tag in _CONTROL_TAGS
        or element.keyword("role") in ("button", "tab")
        or "aria-expanded" in element.attributes
        or any(element.keyword(name) in _TOGGLES for name in _TOGGLE_ATTRIBUTES)
    )


def _is_enabled(control: Element) -> bool:
    # An open accordion's button is `aria-disabled` too, but then its panel is not hidden.
    return "disabled" not in control.attributes and control.keyword("aria-disabled") != "true"


def _targets(control: Element, by_id: dict[str, Element], elements: Elements) -> Iterator[Element]:
    """The panels that a control names, or else the one that follows it."""
    toggles = {control.keyword(name) for name in _TOGGLE_ATTRIBUTES} - {""}
    if not toggles <= _TOGGLES or control.keyword("aria-haspopup") not in ("", "false"):
        return  # it opens a menu or a dialog
    references = " ".join(map(control.get, _TARGET_ATTRIBUTES)).split()
    is_expander = "aria-expanded" in control.attributes
    if (toggles or is_expander or control.keyword("role") == "tab") and "#" in control.get("href"):
        references.append(control.get("href").partition("#")[2])
    named = [by_id[name] for each in references if (name := each.removeprefix("#")) in by_id]
    yield from named
    if is_expander and not any(references):
        holder = control.parent
        title = holder if holder and holder.tag in HEADINGS | {"dt"} else control
        if title.parent and title.end < title.parent.end:
            yield elements[title.end]


def _controls(panel: Element, by_id: dict[str, Element]) -> Iterator[Element]:
    """The controls that a panel names, or that its classes pair it with."""
    if panel.keyword("role") in ("region", "tabpanel"):
        for name in panel.get("aria-labelledby").split():
            if name in by_id and _is_control(by_id[name]):
                yield by_id[name]
    title = panel.previous
    if title and _ACCORDION_BODY.search(panel.get("class")[:300]):  # noqa: SIM102
        if title.tag == "button" or _ACCORDION_TITLE.search(title.get("class")[:300]):
            yield title
