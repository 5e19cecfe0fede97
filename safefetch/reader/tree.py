"""An HTML page as a tree of plain objects, numbered in document order."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from operator import attrgetter

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from safefetch.reader.findings import Findings
from safefetch.reader.tags import names

MAX_NESTING = 10_000

_CONTAINERS = names(
    "address article aside blockquote center details dialog dir div dl fieldset "
    "figcaption figure footer header hgroup main menu nav ol search section summary table "
    "ul"
)
_ITEM_OF = {"td": "table", "th": "table", "tr": "table", "li": "ul", "dd": "dl", "dt": "dl"}
_NESTING = "|".join(sorted(_CONTAINERS | _ITEM_OF.keys()))
_NESTING_START = re.compile(rf"<(?:{_NESTING})[\s/>]", re.IGNORECASE)
_BARE_NESTING = re.compile(rf"(?:</?(?!dialog)(?:{_NESTING})>){{1,1000}}", re.IGNORECASE)
_MARKUP = re.compile(
    r"<(?:!--.*?(?:-->|\Z)|(?:script|style|textarea)\b.*?(?:</(?:script|style|textarea)|\Z)"
    r"""|(/?)([a-z][^\s/>]*+)(?:=\s*+"[^"]*+"|=\s*+'[^']*+'|[^>])*+>?)""",
    re.IGNORECASE | re.DOTALL,
)
_VALUE_NOT_SHOWN = names("checkbox color file image password radio range")
_CLASS_NAME = re.compile(r"[^ \t\n\f\r]+")


class Element:
    """An element, or a comment under the tag `#comment`. Its descendants are `index + 1:end`."""

    __slots__ = (
        "attributes",
        "children",
        "end",
        "has_comment",
        "has_text",
        "index",
        "parent",
        "previous",
        "scope",
        "tag",
    )

    def __init__(
        self,
        tag: str,
        attributes: dict[str, str | None],
        parent: Element | None,
        index: int,
        previous: Element | None = None,
    ) -> None:
        self.tag = tag
        self.attributes = attributes
        self.parent = parent
        self.previous = previous
        self.children: list[Element | str] = []
        self.has_text = self.has_comment = False  # among its own children; blanks are no text
        self.index = index
        self.end = index + 1
        # The shadow root that holds it. Style rules do not cross one.
        self.scope: Element | None = parent.scope if parent else None

    def get(self, name: str) -> str:
        """An attribute's value; empty if it has none."""
        return self.attributes.get(name) or ""

    def keyword(self, name: str) -> str:
        """An attribute's value, trimmed and in lower case."""
        return self.get(name).strip().lower()

    def classes(self) -> list[str]:
        """The names in its `class`, which only ASCII white space separates."""
        names = self.attributes.get("class") or ""
        return (
            names.split() if names.isascii() and names.isprintable() else _CLASS_NAME.findall(names)
        )

    def child_elements(self) -> list[Element]:
        """Its children, less text and comments."""
        return [c for c in self.children if isinstance(c, Element) and c.tag != "#comment"]

    def own_text(self) -> str:
        """The text directly inside it, seen or not."""
        children = self.children
        if len(children) == 1 and isinstance(children[0], str):
            return children[0]
        return "".join([child for child in children if isinstance(child, str)])

    def label(self) -> str:
        """The text that stands for an element with no content: a picture's, or a field's."""
        if self.tag == "input" and self.keyword("type") not in _VALUE_NOT_SHOWN:
            return self.get("value")
        return self.get("alt") if self.tag == "img" else ""

    def holds(self, other: Element | None) -> bool:
        """Whether `other` is this element or inside it."""
        return other is not None and self.index <= other.index < self.end

    def ancestors(self) -> Iterator[Element]:
        """Its parent, and so on up to the root."""
        element = self.parent
        while element is not None:
            yield element
            element = element.parent


class Elements(list[Element]):
    """Every element of a page in document order, which is the order of their `index`."""

    @cached_property
    def by_tag(self) -> dict[str, list[Element]]:
        """The elements of each tag. Many stages want a few rare ones."""
        found = defaultdict(list)
        for element in self:
            found[element.tag].append(element)
        return dict(found)

    @cached_property
    def by_attribute(self) -> dict[str, list[Element]]:
        """The elements that have each attribute."""
        found = defaultdict(list)
        for element in self:
            for name in element.attributes:
                found[name].append(element)
        return dict(found)

    def tagged(self, *tags: str, or_having: Iterable[str] = ()) -> list[Element]:
        """Those with one of `tags` or of the attributes `or_having`, in document order."""
        groups = [self.by_tag[tag] for tag in tags if tag in self.by_tag]
        groups += [self.by_attribute[name] for name in or_having if name in self.by_attribute]
        if len(groups) == 1:
            return groups[0].copy()
        return sorted(set().union(*groups), key=attrgetter("index"))


def parse(html: str, *, scripting: bool) -> Elements:
    """Every element of the page, the root first, as a browser would arrange them."""
    try:
        root = LexborHTMLParser(html, scripting=scripting).root
    except SelectolaxError:  # any text is HTML, so only an allocation can have failed
        raise MemoryError from None
    assert root is not None
    parent = Element("html", root.attributes, None, 0)
    elements = [parent]
    previous: Element | None = None
    resume: list[LexborNode | None] = []
    node = root.first_child
    while True:
        while node is None:
            parent.end = len(elements)
            if parent.parent is None:
                return Elements(elements)
            previous, parent, node = parent, parent.parent, resume.pop()
        tag = node.tag
        if tag == "-text":
            if text := node.text_content:
                parent.children.append(text)
                if not text.isspace():
                    parent.has_text = True
            node = node.next
        elif tag is None or tag == "-comment":
            parent.children.append(_comment(node, parent))
            parent.has_comment = True
            node = node.next
        else:
            element = Element(tag.lower(), node.attributes, parent, len(elements), previous)
            elements.append(element)
            parent.children.append(element)
            if tag == "template" and (content := node.template_fragments()):
                child, element.scope = content[0].first_child, element
            else:
                child = node.first_child
            if child is None:
                previous, node = element, node.next
            else:
                resume.append(node.next)
                parent, previous, node = element, None, child


def walk(root: Element, visit: Callable[[Element], Iterator[Element]]) -> None:
    """Run `visit` on `root`, and on each element that a visit yields before that visit goes on.

    This is recursion on a stack of generators, because the page chooses the depth.
    """
    stack = [visit(root)]
    while stack:
        if (child := next(stack[-1], None)) is None:
            stack.pop()
        else:
            stack.append(visit(child))


def renumbered(root: Element, unwrap: Collection[Element]) -> Elements:
    """Every element, once `children` have been changed. Those in `unwrap` leave only theirs."""
    elements = Elements()

    def visit(parent: Element) -> Iterator[Element]:
        parent.index = len(elements)
        elements.append(parent)
        pending, parent.children, previous = parent.children[::-1], [], None
        while pending:
            child = pending.pop()
            if isinstance(child, str):
                parent.has_text |= not child.isspace()
            elif child in unwrap:
                pending += child.children[::-1]
                continue
            elif child.tag == "#comment":
                parent.has_comment = True
            else:
                child.parent, child.previous, previous = parent, previous, child
                yield child
            parent.children.append(child)
        parent.end = len(elements)

    walk(root, visit)
    return elements


def _comment(node: LexborNode, parent: Element) -> Element:
    comment = Element("#comment", {}, parent, -1)
    comment.children.append((node.comment_content if node.tag else node.html) or "")
    return comment


def outer_comments(html: str) -> list[str]:
    """The comments before the first tag and after `</html>`, which lie outside the tree."""
    before = re.match(r"(?:\s|<!--.*?(?:-->|\Z)|<![^>]*+>|<\?[^>]*+>)*+", html, re.DOTALL)
    _, closed, after = html.rpartition("</html>")
    outside = (before[0] if before else "") + (after if closed else "")
    return re.findall(r"<!--(.*?)(?:-->|\Z)", outside, re.DOTALL)


def within_nesting_limit(html: str, findings: Findings) -> str:
    """`html` with nothing over `MAX_NESTING` blocks deep, where parsing is quadratic."""
    if html.count("<") <= MAX_NESTING or len(_NESTING_START.findall(html)) <= MAX_NESTING:
        return html
    edges = [0]
    for tag, depth in _depths(html):
        if (depth > MAX_NESTING) == (len(edges) % 2 == 1):
            closes_only_this = depth == MAX_NESTING and (tag[2] or "").lower() in _CONTAINERS
            edges.append(tag.end() if closes_only_this else tag.start())
    parts = [html[start:end] for start, end in pairwise([*edges, len(html)])]
    dropped = []
    for number in range(1, len(parts), 2):
        # Bare tags can go and their text stay. One with attributes may be hiding its text.
        parts[number] = _BARE_NESTING.sub("<br>", parts[number])
        if _NESTING_START.search(parts[number]):
            dropped.append(_MARKUP.sub(" ", parts[number]))
            parts[number] = ""
    if text := " ".join(dropped).strip():
        findings.hide("too_deep", text)
        findings.notes.append(f"Text nested over {MAX_NESTING} elements deep was left out.")
    return "".join(parts)


def _depths(html: str) -> Iterator[tuple[re.Match[str], int]]:
    """Each tag, and about how many blocks are open after it."""
    opened: list[str] = []
    counts: Counter[str] = Counter()
    for tag in _MARKUP.finditer(html):
        name = (tag[2] or "").lower()
        family = "ul" if name == "ol" else name
        if name in _CONTAINERS and not tag[1]:
            opened.append(family)
            counts[family] += 1
        elif counts[outer := _ITEM_OF.get(name, family)]:
            while opened[-1] != outer:
                counts[opened.pop()] -= 1
            if name in _CONTAINERS:
                counts[opened.pop()] -= 1
        yield tag, len(opened)
