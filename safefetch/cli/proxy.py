"""`safefetch proxy`: run the egress proxy."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

from safefetch.cli.options import add_policy_options, add_upstream_options, with_policy_flags
from safefetch.errors import PolicyError
from safefetch.proxy.config import Config, parse_config
from safefetch.proxy.service import Service, listen_on
from safefetch.proxy.worker import run_loop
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
    if not 0 <= args.drain_seconds < inf:
        raise ValueError("--drain-seconds must be 0 or more")
    with ExitStack() as sockets:
        listener = sockets.enter_context(listen_on(args.listen))
        admin = sockets.enter_context(listen_on(args.admin)) if args.admin else None
        service = Service(_Loader(args).load, listener, admin, args.workers, args.drain_seconds)
        run_loop(service.run)
    return 0


class _Loader:
    """Reads the file, at the start and on each reload, and applies the flags to it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._had_settings = False

    def load(self) -> Config:
        args = self._args
        table = {} if args.policy is None else read_toml(args.policy)
        if self._had_settings and not table:
            # Caught halfway through being saved, it would read as "any public host".
            raise PolicyError(f"{args.policy}: the file is empty")
        with_policy_flags(Policy(), args)  # so that a bad flag is not laid to the file
        try:
            config = parse_config(
                self._with_flags(table),
                Path(args.policy or "").parent,
                lambda policy: with_policy_flags(policy, args),
            )
        except PolicyError as error:
            raise PolicyError(f"{args.policy}: {error}" if table else str(error)) from None
        self._had_settings = bool(table)
        return config._replace(access=replace(config.access, open_relay=args.open_relay))

    def _with_flags(self, table: dict[str, Any]) -> dict[str, Any]:
        args = self._args
        if args.proxy:
            table = {key: value for key, value in table.items() if key != "proxy_env"}
        names = ("report_only", "proxy", "proxy_resolves")
        return table | {name: getattr(args, name) for name in names if getattr(args, name)}
