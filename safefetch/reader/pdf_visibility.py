"""Which of a PDF page's text a person would see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import hypot, inf
from typing import Any, NamedTuple

from pypdf import PageObject, mult

_SHOWS_TEXT = {b"Tj", b"TJ", b"'", b'"'}
_SETS_FILL = {b"g", b"rg", b"k", b"sc", b"scn", b"cs"}
_EXTENDS_PATH = {b"re", b"m", b"l", b"c", b"v", b"y"}
_FILLS_PATH = {b"f", b"F", b"f*", b"B", b"B*", b"b", b"b*"}
_ENDS_PATH = _FILLS_PATH | {b"S", b"s", b"n"}
_INVISIBLE_MODES = (3, 7)
_FAINTEST = 0.05  # opacity
_LARGEST_UNREADABLE_FONT = 1.5  # points
_MARGIN = 100  # points beyond the edge of the page
_LONGEST_LINE = 1_000  # points
_MAX_BOXES = 1_000
_IDENTITY = [1.0, 0.0, 0.0, 1.0, 0.0, 0.0]
_UNIT_SQUARE = (0, 0, 0, 1, 1, 0, 1, 1)

Matrix = list[float]


class Box(NamedTuple):
    """A rectangle on the page, in points."""

    left: float
    bottom: float
    right: float
    top: float

    @classmethod
    def around(cls, coordinates: Sequence[float], matrix: Matrix) -> Box:
        """`coordinates` holds x, y, x, y and so on."""
        a, b, c, d, e, f = matrix
        points = list(zip(coordinates[::2], coordinates[1::2], strict=False))
        xs, ys = [a * x + c * y + e for x, y in points], [b * x + d * y + f for x, y in points]
        return cls(min(xs), min(ys), max(xs), max(ys))

    def is_near(self, other: Box, gap: float) -> bool:
        """Whether it overlaps `other`, or comes within `gap` of it."""
        across = max(self.left - other.right, other.left - self.right)
        return max(across, self.bottom - other.top, other.bottom - self.top) <= gap


_EVERYWHERE = Box(-inf, -inf, inf, inf)


@dataclass
class _TextState:
    is_white: bool = False
    is_clear: bool = False
    mode: int = 0
    size: float | None = None


@dataclass
class _Stream:
    """The page, or a form object drawn on it. pypdf does not say where a form lies."""

    resources: Any
    to_page: Matrix
    state: _TextState
    saved: list[_TextState] = field(default_factory=list)


class TextExtractor:
    """Extracts the text that is unseen for the reason `keep`; for no reason, the seen text.

    Over the artwork `under` it, white text can be read, and invisible text is the words of a scan.
    """

    def __init__(self, page: PageObject, under: Sequence[Box] = (), keep: str = "") -> None:
        self._page = page
        self._under = under if len(under) <= _MAX_BOXES else [_EVERYWHERE]
        self._keep = keep
        self._streams = [_Stream(_entry(page, "/Resources"), _IDENTITY, _TextState())]
        self._path: list[float] = []
        self._blanked: Any = None
        self.artwork: list[Box] = []
        self.kinds: set[str] = set()

    def extract(self) -> str:
        """The text. `artwork` and `kinds` are filled in on the way."""
        text = self._page.extract_text(
            visitor_operand_before=self._before, visitor_operand_after=self._after
        )
        return text.strip()

    def _before(self, operator: bytes, operands: Any, matrix: Matrix, text_matrix: Matrix) -> None:
        stream = self._streams[-1]
        if operator in _SHOWS_TEXT and operands:
            if kind := self._why_unseen(mult(mult(text_matrix, matrix), stream.to_page)):
                self.kinds.add(kind)
            if kind != self._keep:
                self._blanked, operands[-1] = operands[-1], [] if operator == b"TJ" else b""
        elif operator in _EXTENDS_PATH:
            self._extend_path(operator, operands)
        elif operator in _ENDS_PATH:
            if operator in _FILLS_PATH and self._path and not stream.state.is_white:
                self.artwork.append(Box.around(self._path, mult(matrix, stream.to_page)))
            self._path = []
        elif operator == b"sh":
            self.artwork.append(_EVERYWHERE)
        elif operator == b"INLINE IMAGE":
            self.artwork.append(Box.around(_UNIT_SQUARE, mult(matrix, stream.to_page)))
        elif operator == b"Do":
            self._enter(_resource(stream, "/XObject", operands), mult(matrix, stream.to_page))
        else:
            _set_text_state(stream, operator, operands)

    def _after(self, operator: bytes, operands: Any, *_matrices: Matrix) -> None:
        if operator == b"Do":
            self._streams.pop()
        if self._blanked is not None:
            operands[-1], self._blanked = self._blanked, None

    def _extend_path(self, operator: bytes, operands: list[Any]) -> None:
        if not _are_numbers(operands) or len(operands) % 2:
            return
        if operator == b"re" and len(operands) == 4:
            x, y, width, height = operands
            operands = [x, y, x + width, y, x, y + height, x + width, y + height]
        self._path += operands

    def _enter(self, drawn: Any, matrix: Matrix) -> None:
        outer = self._streams[-1]
        if _entry(drawn, "/Subtype") == "/Image":
            self.artwork.append(Box.around(_UNIT_SQUARE, matrix))
        if _are_numbers(own := _entry(drawn, "/Matrix")) and len(own) == 6:
            matrix = mult(own, matrix)
        resources = _entry(drawn, "/Resources") or outer.resources
        self._streams.append(_Stream(resources, matrix, replace(outer.state)))

    def _why_unseen(self, matrix: Matrix) -> str:
        state, edges = self._streams[-1].state, self._page.mediabox
        size = None if state.size is None else state.size * hypot(matrix[2], matrix[3])
        if size is not None and size * self._page.user_unit <= _LARGEST_UNREADABLE_FONT:
            return "size"
        for place, ends in ((matrix[4], edges[::2]), (matrix[5], edges[1::2])):
            if not min(ends) - _MARGIN < place < max(ends) + _MARGIN:
                return "off_screen"
        if state.mode in _INVISIBLE_MODES:
            kind = "visibility"
        elif state.mode == 0 and (state.is_clear or state.is_white):
            kind = "opacity" if state.is_clear else "colour"
        else:
            return ""
        # pypdf knows where the line starts, but not how far along it the text is.
        line = Box.around((0, 0, _LONGEST_LINE / (hypot(matrix[0], matrix[1]) or 1), 0), matrix)
        return "" if any(line.is_near(box, size or _MARGIN) for box in self._under) else kind


def _set_text_state(stream: _Stream, operator: bytes, operands: list[Any]) -> None:
    state = stream.state
    if operator == b"q":
        stream.saved.append(replace(state))
    elif operator == b"Q" and stream.saved:
        stream.state = stream.saved.pop()
    elif operator in _SETS_FILL:
        state.is_white = _is_white(operator, operands)
    elif operator == b"Tr" and operands:
        state.mode = operands[0]
    elif operator == b"gs":
        if _are_numbers([alpha := _entry(_resource(stream, "/ExtGState", operands), "/ca")]):
            state.is_clear = alpha <= _FAINTEST
    elif operator == b"Tf" and _are_numbers(operands[1:]):
        # A Type 3 font has a matrix of its own, so its size says nothing.
        is_self_scaled = _entry(_resource(stream, "/Font", operands), "/Subtype") == "/Type3"
        state.size = None if is_self_scaled else abs(operands[1])


def _entry(dictionary: Any, key: Any) -> Any:
    """Not `get`, which leaves a reference to another object unresolved."""
    has_it = isinstance(dictionary, dict) and isinstance(key, str) and key in dictionary
    return dictionary[key] if has_it else None


def _resource(stream: _Stream, family: str, operands: list[Any]) -> Any:
    return _entry(_entry(stream.resources, family), operands[0]) if operands else None


def _are_numbers(operands: Any) -> bool:
    is_list = isinstance(operands, list) and bool(operands)
    return is_list and all(isinstance(number, int | float) for number in operands)


def _is_white(operator: bytes, operands: list[Any]) -> bool:
    if not _are_numbers(operands):
        return False
    if operator == b"k":
        return bool(max(operands) <= 0.05)
    # One number for `sc` may be the amount of a spot colour, and four are CMYK.
    return (operator == b"g" or len(operands) == 3) and bool(min(operands) >= 0.95)
