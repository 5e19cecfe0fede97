"""PDF to text."""

from __future__ import annotations

import io
import logging
import unicodedata

from pypdf import PageObject, PdfReader
from pypdf.errors import FileNotDecryptedError

from safefetch.reader.characters import one_line
from safefetch.reader.document import Unreadable
from safefetch.reader.findings import Findings
from safefetch.reader.pdf_visibility import TextExtractor

# A typesetter's "fi" is one character, which no search for the word would find.
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}


class _SkippedContentHandler(logging.Handler):
    """pypdf tells of content that it skipped in its log alone."""

    has_skipped = False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().lower()
        self.has_skipped |= any(sign in message for sign in ("skipp", "decod", "decompress"))


def pdf_to_text(body: bytes, findings: Findings) -> str:
    """The seen text of each page in turn. Raises `Unreadable` for a damaged or locked file."""
    handler = _SkippedContentHandler()
    logging.getLogger("pypdf").handlers = [handler]
    try:
        reader = PdfReader(io.BytesIO(body))
        pages = list(reader.pages)
    except FileNotDecryptedError:
        raise Unreadable("the PDF needs a password") from None
    except MemoryError:
        raise
    except Exception:  # pypdf raises every kind on a damaged file, and may quote it
        raise Unreadable("the PDF is damaged") from None

    texts = [_page_text(page, findings) for page in pages]
    failures = texts.count(None)
    if failures == len(pages):
        raise Unreadable("the PDF is damaged")
    if failures:
        findings.notes.append(
            f"{failures} of {len(pages)} PDF pages are damaged and were left out."
        )
    elif handler.has_skipped:
        findings.notes.append("Part of the PDF is damaged, so text may be missing.")
    elif not any(texts):
        findings.notes.append("The PDF holds no text. It may be a scan.")
    _read_metadata(reader, findings)
    return "\n\n".join(filter(None, texts)).translate(_LIGATURES)


def _read_metadata(reader: PdfReader, findings: Findings) -> None:
    try:
        if metadata := reader.metadata:
            findings.title = one_line(
                str(metadata.title or "").translate(_LIGATURES), findings.hide
            )
            findings.description = one_line(str(metadata.subject or ""), findings.hide)
    except Exception:
        findings.notes.append("The PDF's title is damaged and was left out.")


def _page_text(page: PageObject, findings: Findings) -> str | None:
    try:
        extractor = TextExtractor(page)
        text = extractor.extract()
        if extractor.kinds and extractor.artwork:  # only now is it known what lies under the text
            extractor = TextExtractor(page, extractor.artwork)
            text = extractor.extract()
        for kind in sorted(extractor.kinds):
            findings.hide(kind, TextExtractor(page, extractor.artwork, keep=kind).extract())
    except MemoryError:
        raise
    except Exception:
        return None
    return text
