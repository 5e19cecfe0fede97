"""`safefetch mcp`, and the flags that `safefetch serve` shares with it."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safefetch.cli.exits import Exit
from safefetch.cli.read import add_reader_options, reader_settings_from
from safefetch.cli.run import add_cgroup_option, add_quota_options, parse_variable, quotas_from
from safefetch.errors import needs_extra
from safefetch.fetch.fetcher import Fetcher
from safefetch.rules.policy import Policy
from safefetch.sandbox import Quotas

if TYPE_CHECKING:
    from safefetch.server.pool import PoolSettings

_PYTHON_FLAGS = ("python_allow_hosts", "preload", "env", "read_only", "cgroup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--python",
        nargs="?",
        const="",
        metavar="PATH",
        help="add the run_python tool; PATH is another interpreter or virtual environment for it",
    )
    add_tool_options(parser)


def add_tool_options(parser: argparse.ArgumentParser) -> None:
    """The flags of the `fetch` and `run_python` tools, other than `--python`."""
    add = parser.add_argument
    add("--max-chars", type=int, metavar="N", help="the size of a tool's answer (default: 20000)")
    add_reader_options(parser)
    group = parser.add_argument_group("sandboxes", "Each of these flags may be repeated.")
    for flag, dest, kind, metavar, summary in (
        (
            "--python-allow-host",
            "python_allow_hosts",
            str,
            "HOST",
            "let code reach only these hosts (default: those of --allow-host, or none)",
        ),
        ("--preload", "preload", str, "MODULE", "import this before a sandbox is needed"),
        ("--env", "env", parse_variable, "NAME=VALUE", "set an environment variable"),
        ("--read-only", "read_only", Path, "PATH", "let code read this path"),
    ):
        group.add_argument(
            flag, dest=dest, action="append", default=[], type=kind, metavar=metavar, help=summary
        )
    add_cgroup_option(parser)
    add_quota_options(parser)


def fetch_settings_from(args: argparse.Namespace) -> tuple[int, dict[str, Any]]:
    """The size of a page, and the options of `read`."""
    from safefetch.reader.document import PAGE_CHARS

    settings = reader_settings_from(args)
    # A bad proxy URL should stop the server now, not fail each of the model's calls.
    Fetcher(proxy=settings["proxy"], proxy_resolves=settings["proxy_resolves"]).close()
    return PAGE_CHARS if args.max_chars is None else args.max_chars, settings


def pool_settings_from(args: argparse.Namespace, policy: Policy) -> PoolSettings:
    """Code gets a network only where its hosts are listed, though `fetch` needs no list."""
    from safefetch.server.pool import PoolSettings

    if args.python_allow_hosts:
        policy = dataclasses.replace(policy, allow_hosts=args.python_allow_hosts)
    names = ("read_only", "cgroup", "proxy", "proxy_resolves")
    options = {name: getattr(args, name) for name in names}
    return PoolSettings(
        policy=None if policy.allow_hosts is None else policy,
        quotas=quotas_from(args),
        options={**options, "env": dict(args.env), "python": args.python or None},
        preload=" ".join(args.preload).replace(",", " ").split(),
    )


def run(args: argparse.Namespace) -> int:
    with needs_extra("mcp" if args.python is None else "serve"):
        import mcp  # noqa: F401  # before the reader, which would name the smaller extra
    from safefetch.server.mcp import build_server, serve_stdio_with_python

    logging.basicConfig(format="%(message)s")  # refusals go to standard error
    page_chars, settings = fetch_settings_from(args)
    server = build_server(page_chars, **settings)
    has_flags = any(getattr(args, name) for name in _PYTHON_FLAGS) or quotas_from(args) != Quotas()
    if args.python is None and has_flags:
        raise ValueError("the flags for sandboxes and their quotas need --python")
    # The SDK reads standard input on a thread that it cannot cancel, so a KeyboardInterrupt would
    # wait for the next line. A sandbox's watchdog cleans up however we end.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if args.python is None:
        server.run("stdio")
    else:
        pool = pool_settings_from(args, settings["policy"])
        asyncio.run(serve_stdio_with_python(server, pool, page_chars))
    return Exit.OK
