"""Stands in for `IPython.display`, which models import by habit, where IPython is not installed."""

from .display import display

__all__ = ["HTML", "Image", "Latex", "Markdown", "Math", "clear_output", "display"]


class Markdown:
    """Text in some markup, which is shown as it was written."""

    def __init__(self, data: str = "", **_: object) -> None:
        self.data = data

    def __repr__(self) -> str:
        return self.data


HTML = Latex = Math = Markdown


class Image:
    """A PNG or JPEG image, given as bytes or by the name of its file."""

    def __init__(
        self, data: bytes | str = b"", url: None = None, filename: str = "", **_: object
    ) -> None:
        if filename or not isinstance(data, bytes):
            with open(filename or data, "rb") as file:
                data = file.read()
        self.data = data

    def __repr__(self) -> str:
        return "<Image>"

    def _repr_png_(self) -> bytes | None:
        return self.data if self.data.startswith(b"\x89PNG") else None

    def _repr_jpeg_(self) -> bytes | None:
        return self.data if self.data.startswith(b"\xff\xd8") else None


def clear_output(wait: bool = False) -> None:
    """Does nothing, since output has left the sandbox by now."""
