"""Turning what a server or a stranger wrote into text that stays text."""

from __future__ import annotations


def printable(text: str, limit: int | None = None) -> str:
    """`text` on one line, with control and invisible characters escaped."""
    if limit is not None and len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
