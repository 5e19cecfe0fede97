"""`safefetch read URL`."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from typing import Any

from safefetch.cli.exits import Exit, complain
from safefetch.cli.options import add_fetch_options, settings_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("url")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--markdown", action="store_true", help="print the text alone, not marked as untrusted")
    form("--json", action="store_true", help="print every field, with the hidden text")
    add = parser.add_argument
    add("--whole-page", action="store_true", help="keep menus, footers, comments and every link")
    add("--start", type=int, default=0, metavar="N", help="the character to start from")
    add("--max-chars", type=int, metavar="N", help="print one page of this size (default: all)")
    add_reader_options(parser)


def add_reader_options(parser: argparse.ArgumentParser) -> None:
    """Declare the flags that every command that reads pages takes."""
    add = parser.add_argument
    add("--budget-memory", type=int, metavar="N", help="bytes for a conversion (default: 1 GB)")
    add_fetch_options(parser)


def reader_settings_from(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `read` that the flags of `add_reader_options` stand for."""
    from safefetch.reader.reading import check_budget_memory

    check_budget_memory(args.budget_memory)
    memory = {} if args.budget_memory is None else {"budget_memory": args.budget_memory}
    return settings_from(args) | memory


def run(args: argparse.Namespace) -> int:
    """Print the page, and return the exit code."""
    from safefetch.reader import read

    if (args.markdown or args.json) and (args.start or args.max_chars is not None):
        raise ValueError("--start and --max-chars do not go with --markdown or --json")
    document = read(args.url, whole_page=args.whole_page, **reader_settings_from(args))
    if args.json:
        hidden = [{"kind": piece.kind, "text": piece} for piece in document.hidden]
        text = json.dumps(dataclasses.asdict(document) | {"hidden": hidden}, indent=2)
    elif args.markdown:
        text = document.markdown.removesuffix("\n")
        for note in document.notes:
            complain(note)
        if document.redirects_to:
            complain(f"The page redirects to {document.redirects_to}")
        if document.is_pruned:
            complain("This is the main content only. For the rest, use --whole-page.")
    else:
        text = document.for_model(args.start, args.max_chars)
    sys.stdout.buffer.write(f"{text}\n".encode())  # UTF-8, whatever the locale can hold
    return Exit.OK
