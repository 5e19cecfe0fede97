"""Finding a page's main content: the elements to write, and those to leave out of them.

1. Leave out what the markup names as menus, adverts and the like, unless it holds the content.
2. If one container holds most of the prose that is left, the page is an article. It is cut down
   to that container, less its bylines, captions and links to other articles. Lists, tables and
   other plain text beside the container stay with it.
3. Any other page (a thread, a product, a listing) keeps all that is left of its main region.

Losing content is worse than keeping a menu, so each step gives way when it is unsure.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from safefetch.reader import trimming
from safefetch.reader.boilerplate import (
    TAGS_WITH_A_PURPOSE,
    Purpose,
    is_named_after,
    is_warning,
    purpose_by_markup,
    purpose_by_name,
)
from safefetch.reader.metadata import letters
from safefetch.reader.page_kinds import PageKind
from safefetch.reader.prose import Blocks
from safefetch.reader.revealing import Page
from safefetch.reader.tags import HEADINGS, INLINE, names
from safefetch.reader.text_amounts import Totals
from safefetch.reader.tree import Element

# Lengths, in characters other than white space.
_LONGEST_HEADLINE = 300
_LONGEST_ADVERT = 300
_A_FEW_LINKS = 60
_SHORTEST_ARTICLE = 200
_LONG_ARTICLE = 1_000
_FAR_FROM_HEADLINE = 1_000

# Shares, each of the amount that its comment names.
_SMALLEST_MAIN = 0.15  # the page's text, for `<main>` to be believed
_HOLDS_CONTENT = 0.5  # the page's prose, for a suspect name to be overlooked
_NEARLY_ALL = 0.8  # the same for a name such as "footer"; and of other amounts
_LARGEST_EXTRA = 0.4  # an article's prose, for a caption or the like
_OWN_PROSE = 0.85  # an article's prose, for its teasers to be left out
_NEARLY_AS_GOOD = 0.85  # the best score, for a smaller container to be preferred
_DECLARED_ARTICLE = 0.2  # the region's text, on a page that says that it is an article
_EVIDENT_ARTICLE = 0.6  # the same, on any other page
_MOST_OF_THE_PAGE = 0.9  # the page's text outside menus, where there is no `<main>`
_FEW_LINKS = 0.15  # a block's text, for it to be a further part of an article

_FEWEST_LINES = 3  # of a further part; fewer are a byline or a caption
_FEWEST_RECORDS = 3  # with a date or an author each, for those to be fields and no byline

_NEVER_LEFT_OUT = names("body code html main pre")
_TEXT = HEADINGS | names("dl ol p pre table ul")
_MAY_BE_CONTENT = names("aside button fieldset figcaption form header")
_NOT_CONTAINERS = INLINE | names("blockquote dd dl li ol p pre table tbody thead tr ul")


class MainContent(NamedTuple):
    """What to write. `is_pruned` says whether any seen text lies outside it."""

    roots: list[Element]
    left_out: set[Element]
    is_pruned: bool
    headline: str


def find_main_content(page: Page, title: str, kind: PageKind) -> MainContent:
    """The main content of `page`, or all of it if pruning would leave nothing."""
    return _Finder(page, title, kind).find()


class _Finder:
    def __init__(self, page: Page, title: str, kind: PageKind) -> None:
        self._page = page
        self._kind = kind
        self._title = letters(title)
        self._root = page.elements[0]
        self._seen, self._linked = page.amounts.seen, page.amounts.linked
        self._blocks = Blocks(page)
        self._prose = self._blocks.prose
        self._main = self._main_landmark()
        self._headline = self._find_headline()
        self._subject = self._blocks.text_of(self._headline) if self._headline else ""

    def find(self) -> MainContent:
        left_out, extras = self._boilerplate()
        teasers = {each for each in self._blocks.teasers() if not each.holds(self._headline)}
        seen = self._seen.without(left_out)
        prose = self._prose.without(left_out | extras | teasers)
        if main := self._main:
            outside = prose[self._root] - prose[main]
            self._main = None if outside > max(prose[main], _SHORTEST_ARTICLE) else main
        if article := self._article(seen, prose, left_out | extras):
            container = self._with_all_code_and_tables(article, left_out)
            further = self._further_parts(container, left_out | extras | teasers)
            lead = self._lead(container, prose.without(further))
            roots = sorted([*lead, *further, container], key=lambda element: element.index)
            # In a further part, a date or a "meta" box is a fact, such as a time to cook.
            inner = {e for e in extras if container.holds(e) or e.tag in ("button", "form")}
            left_out |= self._round_an_article(container, left_out, inner, teasers)
            left_out |= {each for each in teasers if not container.holds(each)}
        else:
            container = self._main or self._region(seen, left_out | teasers)
            roots = [container]
            left_out.update(trimming.buttons(container, extras))
            left_out.update(trimming.copies(self._blocks, container, seen))
        left_out.update(trimming.pictures(self._blocks, container, is_article=bool(article)))
        left_out = {each for each in left_out if not each.holds(container)}

        seen = self._seen.without(left_out)
        if not seen[container]:
            return MainContent([self._root], set(), False, "")
        kept = sum(seen[root] for root in roots)
        headline = self._headline
        text = self._subject
        if headline and not (container.holds(headline) and seen[headline]):
            kept += self._seen[headline]
            if not (article and letters(text) in self._title):  # or the title says it already
                roots.insert(0, headline)
        return MainContent(roots, left_out, kept < self._seen[self._root], text)

    def _main_landmark(self) -> Element | None:
        """The page's `<main>`, unless it holds too little to be what it claims."""
        marked = [
            element
            for element in self._seen.having_any(
                self._page.elements.tagged("main", or_having=["role"])
            )
            if element.tag == "main" or element.get("role") == "main"
        ]
        if not marked:
            return None
        main = max(marked, key=lambda element: (self._prose[element], self._seen[element]))
        amounts = self._prose, self._seen
        is_large = any(amount[main] > _SMALLEST_MAIN * amount[self._root] for amount in amounts)
        return main if is_large or any(e.tag == "h1" for e in self._blocks.inside(main)) else None

    def _find_headline(self) -> Element | None:
        """The heading that the page's title repeats, or else its first `<h1>`."""

        def likeness(heading: Element) -> float:
            text = letters(self._blocks.text_of(heading))
            share = len(text) / len(self._title) if text and text in self._title else 0
            # A linked heading is often the site's name, which the title has too.
            rank = 0.5 * (heading.tag == "h1") - 0.3 * self._blocks.is_mostly_links(heading)
            return max(rank + (1 + share / 2 if share > 0.2 else 0), 0)

        headings = [
            element
            for element in self._page.elements.tagged("h1", "h2")
            if 0 < self._seen[element] <= _LONGEST_HEADLINE
        ]
        inside = [each for each in headings if self._main and self._main.holds(each)]
        for candidates in (inside, headings):
            if (best := max(candidates, key=likeness, default=None)) and likeness(best):
                return best
        return None

    def _boilerplate(self) -> tuple[set[Element], set[Element]]:
        """What is no part of any page's content, and what is no part of an article's."""
        purposes = {
            element: purpose
            for element, purpose in self._purposes()
            if element.tag not in _NEVER_LEFT_OUT
            and not element.holds(self._main)
            and (purpose is Purpose.SCREEN_READER or element not in self._blocks.inseparable)
        }
        left_out = self._comments(purposes)
        prose = self._prose.without(left_out)
        extras = set()
        for element, purpose in purposes.items():
            if purpose is Purpose.COMMENTS or self._holds_content(element, purpose, prose):
                continue
            if purpose is Purpose.ARTICLE_EXTRA:
                extras.add(element)
            elif not (element.holds(self._headline) and prose[element]):
                left_out.add(element)
        return left_out, extras

    def _purposes(self) -> Iterator[tuple[Element, Purpose]]:
        opened_panels = self._page.visibility.unfolded
        for element in self._blocks.shown:
            if not element.attributes and element.tag not in TAGS_WITH_A_PURPOSE:
                continue
            is_marked = element.tag in TAGS_WITH_A_PURPOSE or "role" in element.attributes
            declared = purpose_by_markup(element) if is_marked else None
            named = None if element in opened_panels else purpose_by_name(element)
            if not (is_marked or named):
                continue
            if named and not declared and self._is_misnamed(element, named):
                continue
            if element.tag == "header" and self._is_the_site_s(element):
                yield element, Purpose.FRAME
            elif element.tag == "footer" and self._is_a_postscript(element):
                continue
            elif element.tag == "aside" and declared and not named and self._is_a_remark(element):
                if not self._blocks.is_title_and_list(element):  # facts, or ingredients
                    yield element, Purpose.ARTICLE_EXTRA
            elif purpose := min(declared, named) if declared and named else declared or named:
                yield element, purpose

    def _is_misnamed(self, element: Element, purpose: Purpose) -> bool:
        """Whether its name is that of its subject, as with a restaurant's "menu"."""
        if purpose is Purpose.POST_EXTRA:
            return self._kind is not PageKind.THREAD
        if purpose not in (Purpose.FRAME, Purpose.EXTRA, Purpose.SMALL_EXTRA):
            return False
        # Menus, dialogs and boxes for sharing all have something to click.
        if not (self._main and self._main.holds(element)) or self._blocks.controls[element]:
            return False
        heading = self._blocks.opening_heading(element)
        if heading and self._seen[element] > self._seen[heading]:
            return True
        return is_named_after(element, self._subject)

    def _is_the_site_s(self, header: Element) -> bool:
        """Whether a `<header>` is the site's, rather than that of an article or a card."""
        if header not in self._page.elements.by_tag["header"][:2]:  # one for each screen size
            return False
        if self._main and self._main.holds(header):
            return False
        return not any(each.tag in ("article", "li", "section") for each in header.ancestors())

    def _is_a_postscript(self, footer: Element) -> bool:
        """Whether it is an article's own and only sentences, as a correction is."""
        is_own = footer.parent is not None and footer.parent.tag == "article"
        return is_own and self._prose[footer] == self._seen[footer]

    def _is_a_remark(self, aside: Element) -> bool:
        """Whether it is a box of text within the content, rather than a column beside it."""
        parent = aside.parent
        if parent is None or self._linked[aside] > self._seen[aside] / 3:
            return False
        is_among_text = aside.previous is not None and aside.previous.tag in _TEXT
        return is_among_text or parent.tag in ("article", "section")

    def _comments(self, purposes: dict[Element, Purpose]) -> set[Element]:
        """Readers' comments, unless they are what the page is for. Then it is a thread."""
        comments = {
            element
            for element, purpose in purposes.items()
            if purpose is Purpose.COMMENTS and not element.holds(self._headline)
        }
        if not comments or self._kind is PageKind.THREAD:
            return set()
        region = self._main or self._root
        rest = self._prose.without(comments)[region]
        if rest < min(_SHORTEST_ARTICLE, self._prose[region] / 2) or (
            self._kind is PageKind.UNKNOWN
            and rest < _LONG_ARTICLE
            and self._seen.without(comments)[region] < self._seen[region] / 2
        ):
            self._kind = PageKind.THREAD
            return set()
        return comments

    def _holds_content(self, element: Element, purpose: Purpose, prose: Totals) -> bool:
        """Whether it stays in spite of its tag or name, as `<div class="sidebar-layout">` may."""
        main = self._main
        if main and not main.holds(element) and prose[main] > _SHORTEST_ARTICLE:
            return False
        has_verbatim = self._blocks.verbatim[element] and not self._blocks.is_mostly_links(element)
        if purpose is Purpose.FRAME and not element.holds(self._headline):
            is_all = prose[element] > max(_NEARLY_ALL * prose[self._root], _SHORTEST_ARTICLE)
            return is_all or bool(has_verbatim and main and main.holds(element))
        return bool(
            has_verbatim
            or (element.tag == "table" and self._blocks.verbatim[element])
            or (purpose is Purpose.SMALL_EXTRA and self._seen[element] > _LONGEST_ADVERT)
            or prose[element] > _HOLDS_CONTENT * prose[self._root]
            or self._seen[element] > _EVIDENT_ARTICLE * self._seen[main or self._root]
        )

    def _article(self, seen: Totals, prose: Totals, left_out: set[Element]) -> Element | None:
        """The container with the most prose and the least clutter, if the page is an article."""
        if self._kind not in (PageKind.ARTICLE, PageKind.UNKNOWN):
            return None
        region = self._main or self._root
        with_teasers = self._prose.without(left_out)
        clutter = self._blocks.clutter.without(left_out)
        scores: dict[Element, float] = {}
        for element in prose.having_any(self._blocks.inside(region)):
            if element.tag not in _NOT_CONTAINERS:
                teasing = with_teasers[element] - prose[element]
                score = prose[element] - clutter[element] - teasing
                scores[element] = score if self._follows_headline(element, seen) else score / 2
        best = max(scores, key=scores.__getitem__, default=None)
        if best is None or scores[best] <= 0:
            return None
        # Only a page that says that it is an article gives up some prose for a closer cut.
        enough = scores[best] * (_NEARLY_AS_GOOD if self._kind is PageKind.ARTICLE else 1)
        best = [each for each, score in scores.items() if score >= enough and best.holds(each)][-1]
        share = _DECLARED_ARTICLE if self._kind is PageKind.ARTICLE else _EVIDENT_ARTICLE
        if prose[best] < max(_SHORTEST_ARTICLE, share * seen[region]):
            return None
        return best if self._kind is PageKind.ARTICLE else self._widened(best, left_out, region)

    def _widened(self, article: Element, left_out: set[Element], region: Element) -> Element:
        """`article` and what is round it, for as long as that is not mostly links."""
        seen, linked = self._seen.without(left_out), self._linked.without(left_out)
        container = article
        while container is not region and container.parent:
            added = seen[container.parent] - seen[container]
            if linked[container.parent] - linked[container] > max(added / 2, _A_FEW_LINKS):
                break
            container = container.parent
        return container

    def _follows_headline(self, element: Element, seen: Totals) -> bool:
        headline = self._headline
        if headline is None or element.holds(headline):
            return True
        gap = seen.between(headline.end, element.index)
        return element.index > headline.index and gap <= _FAR_FROM_HEADLINE

    def _lead(self, article: Element, prose: Totals) -> list[Element]:
        """The paragraphs between the headline and the article's container."""
        if self._headline is None:
            return []
        between = self._page.elements[self._headline.end : article.index]
        return [each for each in between if each.tag == "p" and prose.own[each.index]]

    def _further_parts(self, article: Element, not_content: set[Element]) -> list[Element]:
        """Blocks beside the prose that are content too: ingredients, facts, verse or answers."""
        seen, linked = self._seen.without(not_content), self._linked.without(not_content)
        lines = self._blocks.plain_lines.without(not_content)
        start = self._headline.end if self._headline else article.index
        found = []
        for inner in (article, *article.ancestors()):
            if inner.parent is None or inner is self._main:
                break
            if inner.tag == "article" and inner.holds(self._headline):
                break
            alike: dict[tuple[str, str], list[Element]] = defaultdict(list)
            for each in seen.having_any(inner.parent.child_elements()):
                if each is inner or each.index < start:
                    continue
                if linked[each] <= _FEW_LINKS * seen[each] or self._blocks.is_title_and_list(each):
                    alike[each.tag, each.get("class")].append(each)
            for group in alike.values():
                is_notice = group[0].tag == "footer" or is_warning(group[0])
                if is_notice or sum(lines[each] for each in group) >= _FEWEST_LINES:
                    found += group
            if not self._main and inner.holds(self._headline or inner):
                break
        return found

    def _with_all_code_and_tables(self, container: Element, left_out: set[Element]) -> Element:
        """`container`, widened to hold each code block, and each table that is in `<main>`."""
        wanted = (self._blocks.verbatim if self._main else self._blocks.code).without(left_out)
        while container.parent and wanted[container] < wanted[self._main or self._root]:
            container = container.parent
        return container

    def _round_an_article(
        self, article: Element, left_out: set[Element], extras: set[Element], teasers: set[Element]
    ) -> set[Element]:
        """Bylines, captions, and links to other articles."""
        prose = self._prose.without(left_out)
        extras = {each for each in extras if prose[each] <= _LARGEST_EXTRA * prose[article]}
        if self._blocks.code[article]:  # a manual, whose captions and lists of links are content
            return {each for each in extras if each.tag in ("button", "form")}
        if self._kind is not PageKind.ARTICLE:
            # Here a date or a "meta" box may be a fact. A byline has links, and comes once.
            named = [e for e in extras if e.tag not in _MAY_BE_CONTENT and self._blocks.controls[e]]
            counts = Counter(each.get("class") for each in named)
            bylines = {each for each in named if counts[each.get("class")] < _FEWEST_RECORDS}
            return bylines.union(trimming.buttons(article, extras))
        # A page that leads to a firm's services often calls itself an article too.
        is_overview = prose.without(teasers)[article] < _OWN_PROSE * prose[article]
        found = extras if is_overview else extras | teasers
        return found.union(trimming.link_blocks(self._blocks, article, prose.without(found)))

    def _region(self, seen: Totals, not_menus: set[Element]) -> Element:
        """For a page with no `<main>`: the smallest part that holds most text outside menus."""
        menus = self._linked.without(not_menus)
        enough = _MOST_OF_THE_PAGE * (seen[self._root] - menus[self._root])
        region = self._root
        for element in self._blocks.shown:
            if element.holds(self._headline or element) and element.tag not in _NOT_CONTAINERS:
                region = element if seen[element] - menus[element] >= enough > 0 else region
        verbatim = self._blocks.verbatim.without(not_menus)
        while region.parent and verbatim[region] < verbatim[self._root]:
            region = region.parent
        return region
