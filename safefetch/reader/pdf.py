"""PDF to text."""

from __future__ import annotations

import io
import logging

from pypdf import PageObject, PdfReader
from pypdf.errors import FileNotDecryptedError

from safefetch.reader.characters import one_line
from safefetch.reader.document import Unreadable
from safefetch.reader.findings import Findings
from safefetch.reader.pdf_visibility import Judge


class _Complaints(logging.Handler):
    """pypdf tells of content that it skipped in its log alone."""

    has_skipped = False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().lower()
        self.has_skipped |= any(sign in message for sign in ("skipp", "decod", "decompress"))


def pdf_to_text(body: bytes, findings: Findings) -> str:
    complaints = _Complaints()
    logging.getLogger("pypdf").handlers = [complaints]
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
    elif complaints.has_skipped:
        findings.notes.append("Part of the PDF is damaged, so text may be missing.")
    elif not any(texts):
        findings.notes.append("The PDF holds no text. It may be a scan.")
    _read_metadata(reader, findings)
    return "\n\n".join(filter(None, texts))


def _read_metadata(reader: PdfReader, findings: Findings) -> None:
    try:
        if metadata := reader.metadata:
            findings.title = one_line(str(metadata.title or ""), findings.hide)
            findings.description = one_line(str(metadata.subject or ""), findings.hide)
    except Exception:
        findings.notes.append("The PDF's title is damaged and was left out.")


def _page_text(page: PageObject, findings: Findings) -> str | None:
    try:
        judge = Judge(page)
        text = judge.extract()
        if judge.kinds and judge.artwork:  # only now is it known what lies under the text
            judge = Judge(page, judge.artwork)
            text = judge.extract()
        for kind in sorted(judge.kinds):
            findings.hide(kind, Judge(page, judge.artwork, keep=kind).extract())
    except MemoryError:
        raise
    except Exception:
        return None
    return text
