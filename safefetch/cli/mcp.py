"""`safefetch mcp`."""

from __future__ import annotations

import argparse

from safefetch.cli.exits import Exit
from safefetch.cli.read import add_reader_options, reader_settings_from
from safefetch.errors import needs_extra
from safefetch.fetch.fetcher import Fetcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--max-chars", type=int, metavar="N", help="the size of a page (default: 20000)")
    add_reader_options(parser)


def run(args: argparse.Namespace) -> int:
    with needs_extra("mcp"):  # before the reader, which would name the smaller extra
        import mcp  # noqa: F401
    from safefetch.reader.document import PAGE_CHARS
    from safefetch.server.mcp import build_server

    settings = reader_settings_from(args)
    # A bad proxy URL should stop the server now, not fail each of the model's calls.
    Fetcher(proxy=settings["proxy"], proxy_resolves=settings["proxy_resolves"]).close()
    build_server(PAGE_CHARS if args.max_chars is None else args.max_chars, **settings).run("stdio")
    return Exit.OK
