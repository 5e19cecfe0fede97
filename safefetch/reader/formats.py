"""Which responses can be read, and as what."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal

from safefetch.reader.tags import names

Format = Literal["html", "pdf", "text", "xml", "unknown"]

_MEDIA_TYPE = re.compile(r"\s*([\w.+-]{1,40}/[\w.+-]{1,80})\s*(?:[;,]|$)", re.ASCII)
_FORMATS: dict[str, Format] = {
    "text/html": "html",
    "application/xhtml+xml": "html",
    "application/pdf": "pdf",
    "application/x-pdf": "pdf",
    "": "unknown",
}
# Labels that say "save this" and nothing of what it is, and the misspelt labels of PDF.
_VAGUE_SUBTYPE = re.compile(r"download|octet|pdf$|^(?:acrobat|attachment|binary|file|save|unknown)")
_PDF_NAME = re.compile(r"""\.pdf(?:["';]|\s*$)""", re.IGNORECASE)
_TEXT_SUBTYPES = names(
    "csv ecmascript graphql javascript json json-seq jsonl markdown ndjson sh sql tex toml yaml"
)


def media_type_of(content_type: str) -> str:
    """The type without its parameters, or nothing if the header does not hold one."""
    found = _MEDIA_TYPE.match(content_type)
    return found[1].lower() if found else ""


def is_named_as_pdf(media_type: str, file_names: Iterable[str]) -> bool:
    """Whether a URL's path or a Content-Disposition says PDF, under some program's own label."""
    is_named = any(_PDF_NAME.search(name) for name in file_names)
    return is_named and media_type.startswith("application/")


def format_of(media_type: str) -> Format | None:
    """`None` for a type that holds no text; "unknown" where only the body can tell."""
    if media_type in _FORMATS:
        return _FORMATS[media_type]
    family, _, subtype = media_type.partition("/")
    syntax = subtype.rpartition("+")[2].removeprefix("x-")
    if family != "image" and "+" not in subtype and _VAGUE_SUBTYPE.search(syntax):
        return "unknown"
    if family not in ("application", "text"):
        return None
    if syntax == "xml":
        return "xml"
    return "text" if family == "text" or syntax in _TEXT_SUBTYPES else None
