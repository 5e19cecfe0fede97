"""What a conversion gathers beside the text."""

from __future__ import annotations

from dataclasses import dataclass, field

from safefetch.reader.characters import one_line
from safefetch.reader.refresh import Refresh

_MAX_PIECES = 1_000


@dataclass
class Findings:
    """Metadata, notes and hidden text, filled in by each stage of a conversion."""

    title: str = ""
    description: str = ""
    open_graph: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    is_pruned: bool = False
    refresh: Refresh | None = None
    _pieces: list[tuple[str, str]] = field(default_factory=list)
    _overflow: dict[str, list[str]] = field(default_factory=dict)

    def hide(self, kind: str, text: str) -> None:
        """Report text that was left out. Past a thousand pieces, the rest are joined by kind."""
        text = one_line(text, self.hide)
        if not text:
            return
        if len(self._pieces) < _MAX_PIECES:
            self._pieces.append((text, kind))
        else:
            self._overflow.setdefault(kind, []).append(text)

    def hidden(self) -> list[tuple[str, str]]:
        """Each piece that was left out, and its kind."""
        return self._pieces + [("\n".join(texts), kind) for kind, texts in self._overflow.items()]
