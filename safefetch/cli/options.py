"""The flags that several commands share."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

from safefetch.rules.budget import Caps
from safefetch.rules.policy import Policy

_POLICY_FLAGS: dict[str, tuple[str, Callable[[str], object], str]] = {
    "allow_hosts": ("HOST", str, "allow only these hosts, such as example.com or '*.example.com'"),
    "deny_hosts": ("HOST", str, "refuse this host"),
    "allow_private_hosts": ("HOST", str, "let this host be non-public, such as localhost:8000"),
    "allow_networks": ("CIDR", str, "open this non-public range"),
    "deny_networks": ("CIDR", str, "refuse this range"),
    "allow_ports": ("PORT", int, "allow only these ports"),
    "allow_schemes": ("SCHEME", str, "allow only this scheme"),
}


def add_policy_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("policy", "Each flag may be repeated, and adds to the file.")
    group.add_argument("--policy", metavar="FILE", help="a TOML policy file")
    for field, (metavar, kind, summary) in _POLICY_FLAGS.items():
        flag = "--" + field.removesuffix("s").replace("_", "-")
        group.add_argument(
            flag, dest=field, action="append", metavar=metavar, type=kind, help=summary
        )


def policy_from(args: argparse.Namespace) -> Policy:
    policy = Policy() if args.policy is None else Policy.from_file(args.policy)
    return with_policy_flags(policy, args)


def with_policy_flags(policy: Policy, args: argparse.Namespace) -> Policy:
    changes: dict[str, Any] = {}
    for field in _POLICY_FLAGS:
        if given := getattr(args, field):
            current = getattr(policy, field)
            kept = () if current == getattr(Policy, field) else current  # a default is not a list
            changes[field] = [*kept, *given]
    return dataclasses.replace(policy, **changes) if changes else policy


def add_fetch_options(parser: argparse.ArgumentParser) -> None:
    add_policy_options(parser)
    defaults = Caps()
    group = parser.add_argument_group("budgets", "'none' lifts a byte or time budget.")
    for name, kind, summary in (
        ("max_hops", int, "requests in a redirect chain"),
        ("budget_bytes", _or_none(int), "body bytes"),
        ("budget_seconds", _or_none(float), "time for the whole fetch"),
    ):
        group.add_argument(
            "--" + name.replace("_", "-"),
            type=kind,
            default=getattr(defaults, name),
            metavar="N",
            help=f"{summary} (default: %(default)s)",
        )
    add_upstream_options(parser)


def add_upstream_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("upstream proxy")
    group.add_argument("--proxy", metavar="URL", help="connect through this proxy")
    group.add_argument(
        "--proxy-resolves", action="store_true", help="send it names; it must enforce the policy"
    )


def settings_from(args: argparse.Namespace) -> dict[str, Any]:
    caps = Caps(args.max_hops, args.budget_bytes, args.budget_seconds).validated()
    upstream = {"proxy": args.proxy, "proxy_resolves": args.proxy_resolves}
    return {"policy": policy_from(args), **caps._asdict(), **upstream}


def _or_none(kind: Callable[[str], float]) -> Callable[[str], float | None]:
    def number(text: str) -> float | None:
        return None if text.strip().lower() == "none" else kind(text)

    return number
