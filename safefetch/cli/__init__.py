"""The `safefetch` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "get": "fetch a URL",
    "check": "judge URLs without connecting",
    "read": "turn a page into text for a model",
    "mcp": "serve the reader to an MCP client over stdio",
    "proxy": "run the egress proxy",
    "run": "run a Python script in the sandbox",
    "serve": "serve sandboxes to many users, over a JSON API and MCP",
    "exec": "run any command, confined to a policy",
    "doctor": "report what this machine can enforce",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130  # as a shell reports SIGINT


def _run(arguments: list[str]) -> int:
    # httpx loads its own command line, with click and rich, wherever those are installed. That
    # takes as long as all the rest of it, and httpx carries on without if the import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    gc.disable()  # imports make no garbage, and looking for it takes a tenth of their time
    import httpx

    from safefetch.cli.exits import Exit, complain, exit_code_for

    parser = argparse.ArgumentParser(
        prog="safefetch",
        description="Fetch URLs chosen by people and models you do not trust.",
        epilog="exit codes: 1 HTTP or other failure, 2 usage, 3 refused, 4 budget, 5 network",
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if arguments[:1] == [name]:  # the others are not even imported
            command = import_module(f"safefetch.cli.{name}")
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    gc.freeze()  # or the first collection would still go through all that was loaded
    gc.enable()
    args = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows holds few characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = int(args.run(args))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush again
        return Exit.FAILED
    except (httpx.HTTPError, ImportError, ValueError, OSError) as error:
        complain(str(error))
        return exit_code_for(error)
    return code
