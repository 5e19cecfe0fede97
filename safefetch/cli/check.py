"""`safefetch check URL...`."""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import httpx

from safefetch.cli.exits import Exit, exit_code_for
from safefetch.cli.options import add_fetch_options, settings_from
from safefetch.errors import Blocked, Reason
from safefetch.fetch.check import check_url
from safefetch.rules.text import printable
from safefetch.rules.url import parse_url

STEPS = ("url", "policy", "dns", "addresses")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("urls", nargs="*", metavar="URL", help="default: one a line from stdin")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    add_fetch_options(parser)


def run(args: argparse.Namespace) -> int:
    settings = settings_from(args)
    codes = set()
    for text in args.urls if args.urls not in ([], ["-"]) else _urls_on_stdin():
        report, code = _check(text, settings)
        codes.add(code)
        print(json.dumps(report) if args.json else _describe(report), flush=True)
    if not codes:
        raise ValueError("there is no URL to check")
    return min(codes - {Exit.OK}, default=Exit.OK)


def _urls_on_stdin() -> Iterator[str]:
    lines = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
    try:
        for line in map(str.strip, lines):
            if line and not line.startswith("#"):
                yield line
    except UnicodeDecodeError:
        raise ValueError("the list of URLs must be saved as UTF-8") from None


def _check(text: str, settings: dict[str, Any]) -> tuple[dict[str, Any], Exit]:
    report: dict[str, Any] = dict.fromkeys(("url", "allowed", "reason", "message", "addresses"))
    try:
        target = check_url(text, **settings)
    except httpx.RequestError as error:
        address = getattr(error, "address", None)
        stopped_at = STEPS.index(_step_of(error))
        verdicts = ["ok"] * stopped_at + ["refused" if isinstance(error, Blocked) else "failed"]
        report.update(allowed=False, reason=getattr(error, "reason", "no_address"))
        report.update(message=str(error), addresses=[address] if address else [])
        code = exit_code_for(error)
    else:
        verdicts = ["ok"] * (len(STEPS) if target.addresses else 2)
        report.update(allowed=True, reason="allowed", addresses=list(target.addresses))
        code = Exit.OK
    verdicts += ["skipped"] * (len(STEPS) - len(verdicts))
    report.update(url=_without_userinfo(text), steps=dict(zip(STEPS, verdicts, strict=True)))
    return report, code


def _step_of(error: httpx.RequestError) -> str:
    if not isinstance(error, Blocked) or error.reason == Reason.DEADLINE:
        return "dns"
    if error.url is None:
        return "url"
    return "addresses" if error.address or error.reason == Reason.INVALID_ADDRESS else "policy"


def _without_userinfo(text: str) -> str:
    try:
        return parse_url(text).href
    except Blocked:
        return text.strip().rpartition("@")[2]


def _describe(report: dict[str, Any]) -> str:
    verdict = "allowed" if report["allowed"] else f"not allowed ({report['reason']})"
    lines = [f"{printable(report['url'], limit=200)}: {verdict}"]
    for step, outcome in report["steps"].items():
        detail = ", ".join(report["addresses"]) if step == "dns" else ""
        if outcome in ("refused", "failed"):
            detail = report["message"]
        lines.append(f"  {step:<10}{outcome:<9}{printable(detail)}".rstrip())
    return "\n".join(lines)
