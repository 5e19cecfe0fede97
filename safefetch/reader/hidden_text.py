"""Reporting the text that a page hides, in pieces that read as they were written."""

from __future__ import annotations

from collections.abc import Iterator

from safefetch.reader.characters import one_line
from safefetch.reader.findings import Findings
from safefetch.reader.tags import INLINE
from safefetch.reader.text_amounts import TextAmounts
from safefetch.reader.tree import Element, Elements, walk
from safefetch.reader.visibility import Visibility


def report_hidden_text(
    elements: Elements, visibility: Visibility, amounts: TextAmounts, findings: Findings
) -> None:
    """Add every comment and unseen text of the whole page to `findings`, in document order."""
    walk(elements[0], _Reporter(elements, visibility, amounts, findings).visit)


class _Reporter:
    """Gathers unseen text, and reports each unbroken run of one kind as a piece."""

    def __init__(
        self,
        elements: Elements,
        visibility: Visibility,
        amounts: TextAmounts,
        findings: Findings,
    ) -> None:
        self._visibility = visibility
        self._amounts = amounts
        self._findings = findings
        self._run: list[str] = []
        self._kind = ""
        self._labels: dict[Element, tuple[str, str]] = {}
        for element in elements.tagged("img", "input"):
            label = element.label()
            if label and (why := visibility.why_label_unseen(element)):
                self._labels[element] = why, f" {one_line(label, findings.hide)} "
        # Only the paths down to something hidden are walked.
        self._on_a_path: set[Element] = set()
        holders = [element for element in elements if element.has_comment]
        above: Element | None
        for above in (*amounts.why_unseen, *self._labels, *holders):
            while above is not None and above not in self._on_a_path:
                self._on_a_path.add(above)
                above = above.parent

    def visit(self, element: Element) -> Iterator[Element]:
        if element.tag == "title" and element.parent and element.parent.tag == "head":
            return
        if element in self._labels:
            self._add(*self._labels[element])
        why = self._amounts.why_unseen.get(element, "")
        if why == "style":  # not reported
            self._add("", "")
            return
        for child in element.children:
            if isinstance(child, str):
                if why or self._run:
                    self._add(self._kind if child.isspace() else why, child)
            elif child.tag == "#comment":
                self._findings.hide("comment", child.own_text())
            elif child in self._on_a_path:
                yield child
            elif self._run:
                self._add("" if self._amounts.seen[child] else self._kind, _gap_after(child))
        if self._run:
            self._run.append(_gap_after(element))
            is_removed = self._visibility.is_removed
            if not element.parent or (is_removed(element) and not is_removed(element.parent)):
                self._add("", "")

    def _add(self, kind: str, text: str) -> None:
        """Go on with the run, or end it if `kind` is another. Seen text has no kind."""
        if kind != self._kind:
            if self._run:
                self._findings.hide(self._kind, "".join(self._run))
            self._run, self._kind = [], kind
        if kind:
            self._run.append(text)


def _gap_after(element: Element) -> str:
    return "" if element.tag in INLINE or "-" in element.tag else " "
