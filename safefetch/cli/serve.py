"""`safefetch serve`: sandboxes for many users, over a JSON API and MCP."""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import ipaddress
import sys
from pathlib import Path

from safefetch.cli.exits import Exit, complain
from safefetch.cli.mcp import add_tool_options, fetch_settings_from, pool_settings_from
from safefetch.errors import needs_extra
from safefetch.proxy.daemon.service import listen_on
from safefetch.sandbox import SandboxUnavailable
from safefetch.server.ids import MAX_REPLICA

# Each number's type, default, least and greatest value, and help.
_NUMBERS: dict[str, tuple[type, float, float, float, str]] = {
    "--max-sandboxes": (int, 32, 1, 10_000, "sandboxes in use at once"),
    "--warm": (int, 4, 0, 10_000, "sandboxes kept started for the next users"),
    "--idle-seconds": (float, 600, 0.001, 10**9, "end a sandbox that is unused for this long"),
    "--drain-seconds": (float, 25, 0, 10**9, "how long open sandboxes may go on after SIGTERM"),
    "--drain-idle-seconds": (float, 2, 0, 10**9, "replaces --idle-seconds after SIGTERM"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Audit records go to standard output as JSON. SIGTERM drains."
    add = parser.add_argument
    add("--listen", default="127.0.0.1:8194", metavar="HOST:PORT", help="default: %(default)s")
    add("--token-file", required=True, type=Path, metavar="FILE", help="holds the callers' token")
    for flag, (kind, default, _, _, summary) in _NUMBERS.items():
        add(flag, type=kind, default=default, metavar="N", help=f"{summary} (default: {default})")
    add("--python", metavar="PATH", help="the interpreter or virtual environment for sandboxes")
    add("--tls-cert", type=Path, metavar="FILE", help="serve https with this PEM certificate chain")
    add("--tls-key", type=Path, metavar="FILE", help="its key, if that is in another file")
    group = parser.add_argument_group("replicas", "Give both, and the same token to each replica.")
    group.add_argument("--replica", type=int, metavar="N", help="this replica's number")
    group.add_argument(
        "--replica-url", metavar="URL", help="where replica {replica} is: http://box-{replica}:8194"
    )
    add_tool_options(parser)


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    if sys.platform != "linux":
        raise SandboxUnavailable("the service needs Linux; RemoteSandbox can use it from anywhere")
    with needs_extra("serve"):
        import mcp  # noqa: F401  # before the reader, which would name a smaller extra
    from safefetch.server import secrecy
    from safefetch.server.daemon import ServiceSettings, serve

    page_chars, reader = fetch_settings_from(args)
    with listen_on(args.listen) as listener:
        host, port = listener.getsockname()[:2]
        on_loopback = ipaddress.ip_address(host).is_loopback
        token = secrecy.read_token(args.token_file, on_loopback=on_loopback)
        reader["policy"] = secrecy.closed_to_service(
            reader["policy"], host, port, has_replicas=args.replica is not None
        )
        pool = dataclasses.replace(
            pool_settings_from(args, reader["policy"]),
            max_sandboxes=args.max_sandboxes,
            warm=args.warm,
            idle_seconds=args.idle_seconds,
        )
        for secret in filter(None, (args.token_file, args.tls_key or args.tls_cert)):
            secrecy.check_hidden(secret, pool)
        if pool.policy is None:
            complain("sandboxes have no network; --python-allow-host HOST gives them one")
        settings = ServiceSettings(
            token=token,
            pool=pool,
            reader=reader,
            page_chars=page_chars,
            replica=args.replica or 0,
            replica_url=args.replica_url,
            drain_seconds=args.drain_seconds,
            drain_idle_seconds=args.drain_idle_seconds,
            tls_cert=args.tls_cert,
            tls_key=args.tls_key,
        )
        asyncio.run(serve(listener, settings))
    return Exit.OK


def _check_flags(args: argparse.Namespace) -> None:
    for flag, (_, _, least, most, _) in _NUMBERS.items():
        if not least <= getattr(args, flag[2:].replace("-", "_")) <= most:
            raise ValueError(f"{flag} must be from {least:,} to {most:,}")
    if (args.replica is None) != (args.replica_url is None):
        raise ValueError("--replica and --replica-url go together")
    if not 0 <= (args.replica or 0) <= MAX_REPLICA:
        raise ValueError(f"--replica must be from 0 to {MAX_REPLICA:,}")
    if args.preload and not args.warm:
        raise ValueError("--preload is for sandboxes kept started, so it needs --warm 1 or more")
    if args.tls_key and not args.tls_cert:
        raise ValueError("--tls-key needs --tls-cert")
