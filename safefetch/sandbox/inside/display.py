"""Turns what a cell shows into text or a PNG image."""

import _thread
import io
import os
import sys

from . import replies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LONGEST_SIDE = 4000  # pixels; drawing far more would spend the memory quota

_sending = _thread.allocate_lock()
# A figure can be displayed, shown and still open when its cell ends. It is sent again only if it
# has changed. This holds each figure that this cell has sent, with the image.
_sent_figures: "dict[Any, bytes]" = {}
last_shown: "list[Any]" = []  # one figure at most, which `pyplot.savefig` may yet be asked for


def display(*objects: object, **_: object) -> None:
    for each in objects:
        if not _show_image(each):
            print(each if isinstance(each, str) else _text(each))


def show_value(value: object) -> None:
    """Send a cell's last expression."""
    if _is_figure(value):
        _close(value)
    _show_image(value)
    replies.send_text(replies.VALUE, _text(value))


def show_open_figures(*_: object, **__: object) -> None:
    """Takes the place of `pyplot.show`. As in a notebook, it closes what it has shown."""
    pyplot = sys.modules["matplotlib.pyplot"]
    figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
    pyplot.close("all")  # first, so that one which cannot be drawn does not fail every later cell
    for figure in figures:
        _show_figure(figure)


def forget_figures() -> None:
    _sent_figures.clear()


def _is_figure(value: object) -> bool:
    module = sys.modules.get("matplotlib.figure")
    return module is not None and isinstance(value, module.Figure)


def _close(figure: object) -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(figure)


def _show_figure(figure: "Any") -> None:
    if not (figure.axes or figure.texts or figure.images or figure.lines or figure.artists):
        return
    last_shown[:] = [figure]
    image = io.BytesIO()
    dpi = min(figure.dpi, _LONGEST_SIDE / max(figure.get_size_inches()))
    figure.savefig(image, format="png", dpi=dpi, bbox_inches="tight")
    if _sent_figures.get(figure) != image.getvalue():
        _sent_figures[figure] = image.getvalue()
        _send(image.getvalue())


def _show_image(value: object) -> bool:
    """False if `value` is not an image."""
    if _is_figure(value):
        _show_figure(value)
        return True
    if (plotly := sys.modules.get("plotly.basedatatypes")) and isinstance(value, plotly.BaseFigure):
        value.show()  # which says that it cannot
        return True
    image = _notebook_form(value, "_repr_png_") or _from_jpeg(_notebook_form(value, "_repr_jpeg_"))
    if isinstance(image, str):
        import base64

        image = base64.b64decode(image)
    if not isinstance(image, bytes) or not image.startswith(_PNG_SIGNATURE):
        return False
    _send(image)
    return True


def _from_jpeg(jpeg: object) -> bytes | None:
    if not jpeg:
        return None
    import base64
    import importlib

    data = base64.b64decode(jpeg) if isinstance(jpeg, str) else jpeg
    png = io.BytesIO()
    importlib.import_module("PIL.Image").open(io.BytesIO(data)).convert("RGB").save(png, "png")  # type: ignore[arg-type]
    return png.getvalue()


def _notebook_form(value: object, method: str) -> object:
    """The result of one of the methods by which objects offer themselves to a notebook."""
    if not hasattr(type(value), method):  # not the object, which may claim every attribute
        return None
    form = getattr(value, method)()
    return form[0] if isinstance(form, tuple) else form


def _text(value: object) -> str:
    """`repr`, unless that only names the object and it has some text for notebooks."""
    text = repr(value)
    if text.startswith("<") and text.endswith(">"):
        for method in ("_repr_markdown_", "_repr_latex_", "_repr_html_"):
            if isinstance(form := _notebook_form(value, method), str):
                return form
    return text


def _send(image: bytes) -> None:
    if not replies.is_interpreter():
        os.write(2, b"A child process cannot show an image: save it, or return it to the cell.\n")
        return
    with _sending:
        replies.send(replies.IMAGE_START)
        replies.send(replies.IMAGE_PART, image)
        replies.send(replies.IMAGE_END)
