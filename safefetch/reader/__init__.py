"""Read a URL for a model: its main text, without what a person would not see, marked as untrusted.

`reading` fetches, and `pool` hands the body to a `worker` process, where `convert` picks the
format. A page goes through `tree` (parsing), `css` and `visibility` (what is seen), `revealing`
(what a script would show), `main_content` (what is worth reading) and `writer`.
"""

from importlib.util import find_spec

from safefetch.errors import needs_extra
from safefetch.reader.document import Document, Hidden, Unreadable
from safefetch.reader.reading import read, read_async

__all__ = ["Document", "Hidden", "Unreadable", "read", "read_async"]

# Only the worker process imports the parsers, so look for them now and say what is missing.
with needs_extra("read"):
    for _name in ("feedparser", "fontTools", "html_to_markdown", "pypdf", "selectolax", "tinycss2"):
        if find_spec(_name) is None:
            raise ModuleNotFoundError(name=_name)
