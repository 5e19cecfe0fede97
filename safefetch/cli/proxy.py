"""`safefetch proxy`: run the egress proxy."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from pathlib import Path

from safefetch.cli.options import add_policy_options, add_upstream_options, with_policy_flags
from safefetch.errors import PolicyError
from safefetch.proxy.config import Config, parse_config
from safefetch.proxy.daemon.service import Service, listen_on
from safefetch.proxy.daemon.worker import run_loop
from safefetch.rules.policy import Policy, read_toml


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Decisions go to standard output as JSON. SIGHUP reloads; SIGTERM drains."
    parser.add_argument(
        "--listen", default="127.0.0.1:3128", metavar="HOST:PORT", help="default: %(default)s"
    )
    parser.add_argument("--admin", metavar="HOST:PORT", help="serve /metrics and /healthz here")
    parser.add_argument(
        "--open-relay",
        action="store_true",
        help="serve unnamed clients on an address other than loopback",
    )
    parser.add_argument(
        "--report-only",
        action="store_true",
        help="log what allow_hosts would refuse, and let it pass",
    )
    parser.add_argument(
        "--workers", type=int, default=1, metavar="N", help="processes (default: %(default)s)"
    )
    parser.add_argument(
        "--drain-seconds",
        type=float,
        default=25,
        metavar="N",
        help="how long open connections may go on after SIGTERM (default: %(default)s)",
    )
    add_policy_options(parser)
    add_upstream_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.workers < 1:
        raise ValueError("--workers must be 1 or more")
    if args.workers > 1 and sys.platform == "win32":
        raise ValueError("--workers must be 1 on Windows, which cannot hand a socket to a child")
    if not 0 <= args.drain_seconds < inf:
        raise ValueError("--drain-seconds must be 0 or more")
    with ExitStack() as sockets:
        listener = sockets.enter_context(listen_on(args.listen))
        admin = sockets.enter_context(listen_on(args.admin)) if args.admin else None
        service = Service(lambda: _load(args), listener, admin, args.workers, args.drain_seconds)
        run_loop(service.run)
    return 0


def _load(args: argparse.Namespace) -> Config:
    """Read the file, at the start and on each reload, and apply the flags to it."""
    table = {} if args.policy is None else read_toml(args.policy)
    with_policy_flags(Policy(), args)  # so that a bad flag is not laid to the file
    if args.proxy:
        table.pop("proxy_env", None)
    names = ("report_only", "proxy", "proxy_resolves")
    table |= {name: getattr(args, name) for name in names if getattr(args, name)}
    try:
        directory = Path(args.policy or "").parent
        config = parse_config(table, directory, lambda policy: with_policy_flags(policy, args))
    except PolicyError as error:
        raise PolicyError(f"{args.policy}: {error}" if args.policy else str(error)) from None
    return config._replace(access=replace(config.access, open_relay=args.open_relay))
