"""Adjusts a few libraries as they are imported, so that code written for a notebook works.

Patching `show` rather than supplying a matplotlib backend keeps plots coming after
`matplotlib.use("Agg")`, which models often write, and leaves child processes alone.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def _patch_pyplot(pyplot: "Any") -> None:
    """Showing a figure closes it, so a `savefig` that came after would write a blank image."""
    import functools

    from .display import last_shown, show_open_figures

    save_current, new_manager = pyplot.savefig, pyplot.new_figure_manager

    @functools.wraps(save_current)
    def savefig(*arguments: object, **options: object) -> object:
        save = last_shown[0].savefig if last_shown and not pyplot.get_fignums() else save_current
        return save(*arguments, **options)

    @functools.wraps(new_manager)
    def new_figure_manager(*arguments: object, **options: object) -> object:
        last_shown.clear()
        return new_manager(*arguments, **options)

    vars(pyplot).update(
        show=show_open_figures, savefig=savefig, new_figure_manager=new_figure_manager
    )


def _patch_figure(figure: "Any") -> None:
    from .display import display

    figure.Figure.show = lambda self, *_, **__: display(self)


def _patch_pillow(image: "Any") -> None:
    from .display import display

    image.Image.show = lambda self, *_, **__: display(self)


def _patch_plotly(module: "Any") -> None:
    def show(*_: object, **__: object) -> None:
        advice = "Draw it with matplotlib, or save it with write_html."
        print(f"A plotly figure needs a browser, so it cannot be shown. {advice}", file=sys.stderr)

    module.BaseFigure.show = show


def _patch_ipython(module: "Any") -> None:
    from .display import display

    module.display = display


def _patch_multiprocessing(package: "Any") -> None:
    # Only a forked worker has the functions that cells define, and Python 3.14 stopped forking by
    # default. The public set_start_method would make a cell's own call of it fail.
    package.context._default_context._default_context = package.get_context("fork")


_PATCHES: "dict[str, Callable[[Any], None]]" = {
    "matplotlib.pyplot": _patch_pyplot,
    "matplotlib.figure": _patch_figure,
    "PIL.Image": _patch_pillow,
    "plotly.basedatatypes": _patch_plotly,
    "IPython.display": _patch_ipython,
    "multiprocessing": _patch_multiprocessing,
}


class PatchingFinder:
    """Finds those modules as usual, and has each patched once it has run."""

    def find_spec(self, name: str, *arguments: "Any") -> "Any":
        if name not in _PATCHES:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, *arguments)):
                spec.loader = PatchingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class PatchingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _PATCHES[module.__name__](module)


def install() -> None:
    sys.meta_path.insert(0, PatchingFinder())
    for name in _PATCHES.keys() & sys.modules.keys():  # a .pth file has imported it
        _PATCHES[name](sys.modules[name])


def provide_ipython_display() -> None:
    """Let `from IPython.display import ...` work where IPython is not installed.

    There is no stand-in for `IPython` itself, which libraries would take for a real one.
    """
    import importlib.util

    if "IPython" not in sys.modules and importlib.util.find_spec("IPython") is None:
        from . import ipython_display

        sys.modules["IPython.display"] = ipython_display


def close_figures() -> None:
    if hasattr(pyplot := sys.modules.get("matplotlib.pyplot"), "close"):
        pyplot.close("all")  # type: ignore[union-attr]


def show_figures() -> None:
    """Send the figures that a cell has left open."""
    if "matplotlib.figure" in sys.modules:
        from .display import forget_figures, show_open_figures

        try:
            if "matplotlib.pyplot" in sys.modules:
                show_open_figures()
        finally:
            forget_figures()
