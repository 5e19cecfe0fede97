"""What kind of page a page declares itself to be, in its metadata and its URL."""

from __future__ import annotations

import re
from collections import Counter
from enum import Enum, auto

from safefetch.reader.tree import Elements


class PageKind(Enum):
    """It decides how closely the content is cut out, and whether replies are part of it."""

    THREAD = auto()
    PRODUCT = auto()
    LISTING = auto()
    ARTICLE = auto()
    UNKNOWN = auto()


_SCHEMA_TYPE = re.compile(r'"@type"\s*+:\s*+\[?\s*+"(\w++)"')
_THREAD_TYPES = {"DiscussionForumPosting", "QAPage"}
_LISTING_TYPES = {"CollectionPage", "OfferCatalog", "SearchResultsPage"}
_BY_OPEN_GRAPH_TYPE = {
    "article": PageKind.ARTICLE,
    "og:product": PageKind.PRODUCT,
    "product": PageKind.PRODUCT,
    "product.item": PageKind.PRODUCT,
    "product.group": PageKind.LISTING,
}
_THREAD_URL = re.compile(
    r"[/.](?:forums?|discuss|discussions?|community)[/.]|forums?\.\w+/"
    r"|/(?:threads?|questions|comments|issues|pull)/\w|/(?:viewtopic|showthread)\b",
    re.IGNORECASE,
)


def kind_of_page(elements: Elements, url: str, open_graph_type: str) -> PageKind:
    """Going by schema.org types, then the OpenGraph type and the words in the URL."""
    types: Counter[str] = Counter()
    for element in elements.tagged("script", or_having=["itemtype"]):
        if element.tag == "script" and element.keyword("type") == "application/ld+json":
            types.update(_SCHEMA_TYPE.findall(element.own_text()))
        elif "itemtype" in element.attributes:
            types[element.get("itemtype").strip().rpartition("/")[2]] += 1
    if types.keys() & _THREAD_TYPES:
        return PageKind.THREAD
    if any(name.endswith(("NewsArticle", "BlogPosting")) for name in types):
        return PageKind.ARTICLE
    if _THREAD_URL.search(url):
        return PageKind.THREAD
    if "Article" in types:
        return PageKind.ARTICLE
    if types.keys() & _LISTING_TYPES:
        return PageKind.LISTING
    if types["Product"] and "product" not in open_graph_type.lower():
        is_one = types["Product"] == 1 and types["Offer"] == 1 and "ItemList" not in types
        return PageKind.PRODUCT if is_one else PageKind.LISTING
    return _BY_OPEN_GRAPH_TYPE.get(open_graph_type.lower(), PageKind.UNKNOWN)
