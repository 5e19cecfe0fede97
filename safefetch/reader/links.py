"""Where links lead, and which of their targets are worth a model's tokens."""

from __future__ import annotations

from ada_url import join_url

_LINK_SCHEMES = ("http:", "https:", "mailto:", "tel:", "ftp:")


def absolute_url(base: str, reference: str) -> str:
    """Empty if `reference` is not a URL, or is one like `javascript:` that leads nowhere."""
    try:
        url = join_url(base, reference)
    except ValueError:
        return ""
    return url if url.startswith(_LINK_SCHEMES) else ""


class Links:
    """The targets to write for one page. If `is_sparing`, none twice, and none on this page."""

    def __init__(self, base_url: str, page_url: str = "", *, is_sparing: bool = False) -> None:
        self.is_sparing = is_sparing
        self._base_url = base_url
        self._page_url = page_url.partition("#")[0]
        self._absolute: dict[str, str] = {}
        self._written: set[str] = set()

    def absolute(self, reference: str) -> str:
        """`absolute_url` against the page's base."""
        if (url := self._absolute.get(reference)) is None:
            url = self._absolute[reference] = absolute_url(self._base_url, reference)
        return url

    def is_on_this_page(self, reference: str) -> bool:
        """Whether it only scrolls. A script makes another page of `#/path` or `#!path`."""
        page, _, fragment = self.absolute(reference).partition("#")
        is_here = page == self._page_url or reference.startswith("#")
        return is_here and not fragment.startswith(("/", "!"))

    def target(self, reference: str) -> str:
        """The URL to write for a link, or nothing if its text is to stand alone."""
        url = self.absolute(reference)
        if self.is_sparing and (url in self._written or self.is_on_this_page(reference)):
            return ""
        return url

    def mark_written(self, url: str) -> None:
        """Record that a link to `url` is in the text. An empty link never gets that far."""
        self._written.add(url)
