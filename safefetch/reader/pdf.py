"""PDF to text."""

from __future__ import annotations

import io
import logging
from dataclasses import dataclass, replace
from math import hypot
from typing import Any

from pypdf import PageObject, PdfReader, mult
from pypdf.errors import FileNotDecryptedError

from safefetch.reader.characters import one_line
from safefetch.reader.document import Unreadable
from safefetch.reader.findings import Findings

_SHOWS_TEXT = {b"Tj", b"TJ", b"'", b'"'}
_SETS_FILL = {b"g", b"rg", b"k", b"sc", b"scn", b"cs"}
_FILLS = {b"f", b"F", b"f*", b"B", b"B*", b"b", b"b*"}
_PAINTS = {b"Do", b"sh", b"INLINE IMAGE"}
_INVISIBLE_MODE = 3
_LARGEST_UNREADABLE_FONT = 1.5  # points
_MARGIN = 100  # points beyond the edge of the page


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
        judge = _Judge(page, keep="")
        text = judge.extract()
        if not judge.kinds:
            return text
        if judge.has_artwork and judge.kinds & {"colour", "visibility"}:
            judge = _Judge(page, keep="", has_artwork=True)
            text = judge.extract()
        for kind in sorted(judge.kinds):
            findings.hide(kind, _Judge(page, kind, judge.has_artwork).extract())
    except MemoryError:
        raise
    except Exception:
        return None
    return text


@dataclass
class _Ink:
    is_white: bool = False
    mode: int = 0
    size: float | None = None


class _Judge:
    """Extracts the text that is unseen for the reason `keep`; for no reason, the seen text.

    On a page with artwork, white text may lie over it, and invisible text is the words of a scan.
    """

    def __init__(self, page: PageObject, keep: str, has_artwork: bool = False) -> None:
        self._page = page
        self._keep = keep
        self._trusts_ink = not has_artwork
        self._ink = _Ink()
        self._saved: list[_Ink] = []
        self._form_depth = 0
        self._blanked: Any = None
        self.has_artwork = has_artwork
        self.kinds: set[str] = set()

    def extract(self) -> str:
        text = self._page.extract_text(
            visitor_operand_before=self._before, visitor_operand_after=self._after
        )
        return text.strip()

    def _before(self, operator: bytes, operands: list[Any], matrix: Any, text_matrix: Any) -> None:
        ink = self._ink
        if operator in _SHOWS_TEXT and operands:
            if kind := self._why_unseen(mult(text_matrix, matrix)):
                self.kinds.add(kind)
            if kind != self._keep:
                self._blanked, operands[-1] = operands[-1], [] if operator == b"TJ" else b""
        elif operator == b"q":
            self._saved.append(replace(ink))
        elif operator == b"Q" and self._saved:
            self._ink = self._saved.pop()
        elif operator in _SETS_FILL:
            ink.is_white = _is_white(operator, operands)
        elif operator == b"Tr" and operands:
            ink.mode = operands[0]
        elif operator == b"Tf" and len(operands) == 2:
            ink.size = None if self._is_self_scaled(operands[0]) else abs(operands[1])
        elif operator in _PAINTS or (operator in _FILLS and not ink.is_white):
            self.has_artwork = True
            self._form_depth += operator == b"Do"

    def _after(self, operator: bytes, operands: list[Any], *_matrices: Any) -> None:
        self._form_depth -= operator == b"Do"
        if self._blanked is not None:
            operands[-1], self._blanked = self._blanked, None

    def _is_self_scaled(self, font: str) -> bool:
        """A Type 3 font has a matrix of its own, so its size says nothing."""
        try:
            resources: Any = self._page["/Resources"]
            return bool(resources["/Font"][font]["/Subtype"] == "/Type3")
        except KeyError:
            return True

    def _why_unseen(self, matrix: list[float]) -> str:
        if self._form_depth:  # pypdf does not say where on the page a form is drawn
            return ""
        ink, box = self._ink, self._page.mediabox
        if ink.size is not None:
            points = ink.size * hypot(matrix[2], matrix[3]) * self._page.user_unit
            if points <= _LARGEST_UNREADABLE_FONT:
                return "size"
        for place, edges in ((matrix[4], box[::2]), (matrix[5], box[1::2])):
            if not min(edges) - _MARGIN < place < max(edges) + _MARGIN:
                return "off_screen"
        if self._trusts_ink and ink.mode == _INVISIBLE_MODE:
            return "visibility"
        return "colour" if self._trusts_ink and ink.is_white and ink.mode == 0 else ""


def _is_white(operator: bytes, operands: list[Any]) -> bool:
    if not operands or not all(isinstance(number, int | float) for number in operands):
        return False
    if operator == b"k":
        return bool(max(operands) <= 0.05)
    # One number for `sc` may be the amount of a spot colour, and four are CMYK.
    return (operator == b"g" or len(operands) == 3) and bool(min(operands) >= 0.95)
