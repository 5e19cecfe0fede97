"""`safefetch get URL`."""

from __future__ import annotations

import argparse
import os
import sys
from time import monotonic
from typing import Any

from safefetch.cli.exits import Exit, complain
from safefetch.cli.options import add_fetch_options, settings_from
from safefetch.fetch.fetcher import Fetcher
from safefetch.fetch.response import Response
from safefetch.rules.text import printable

_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url")
    add("-o", "--output", metavar="FILE", help="save the body, whole or not at all")
    add("-H", "--header", action="append", default=[], type=_header, metavar="'NAME: VALUE'")
    add("-X", "--method", help="default: GET, or POST with --data")
    add("-d", "--data", metavar="TEXT", help="the request's body")
    add("--send-credentials", action="store_true", help="send them, to the first origin only")
    add("--no-redirects", action="store_true", help="do not follow redirects")
    add("--content-type", action="append", metavar="TYPE", help="refuse others; such as 'image/*'")
    add("--truncate", action="store_true", help="cut the body at the byte budget")
    add_fetch_options(parser)


def run(args: argparse.Namespace) -> int:
    options: dict[str, Any] = {
        "method": args.method or ("GET" if args.data is None else "POST"),
        "content": None if args.data is None else os.fsencode(args.data),
        "headers": args.header,
        "send_credentials": args.send_credentials,
        "follow_redirects": not args.no_redirects,
        "content_types": args.content_type,
        "truncate": args.truncate,
    }
    with Fetcher(**settings_from(args)) as fetcher:
        if args.output in (None, "-"):
            with fetcher.stream(args.url, **options) as response:
                _print_body(response)
        else:
            with _ProgressBar() as bar:
                progress = bar.draw if sys.stderr.isatty() else None
                response = fetcher.download(args.url, args.output, progress=progress, **options)
    if response.stripped_headers:
        hint = "" if args.send_credentials else " (credentials need --send-credentials)"
        complain(f"held back: {', '.join(response.stripped_headers)}{hint}")
    if response.truncated:
        complain(f"the body was cut at {args.budget_bytes} bytes")
    if response.is_error:
        response.raise_for_status()
    return Exit.OK


def _header(text: str) -> tuple[bytes, bytes]:
    name, colon, value = os.fsencode(text).partition(b":")
    if not colon or not name.strip():
        raise argparse.ArgumentTypeError("write a header as 'Name: value'")
    return name, value


def _print_body(response: Response) -> None:
    if not sys.stdout.isatty():
        for piece in response.iter_bytes():
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
        return
    response.read()  # a terminal gets text, and none of the server's escape sequences
    for line in response.text.splitlines():
        print("\t".join(map(printable, line.split("\t"))))


class _ProgressBar:
    def __init__(self) -> None:
        self._line = ""
        self._next_draw = 0.0

    def draw(self, saved: int, total: int | None) -> None:
        self._line = f"{saved / 1e6:.1f} MB"
        if total:
            bar = "#" * (_BAR_WIDTH * saved // total)
            self._line = f"[{bar:<{_BAR_WIDTH}}] {saved / total:4.0%} {self._line}"
        if monotonic() >= self._next_draw:
            self._next_draw = monotonic() + _REDRAW_SECONDS
            print(f"\r{self._line}", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> _ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._line:
            print(f"\r{self._line}", file=sys.stderr)
