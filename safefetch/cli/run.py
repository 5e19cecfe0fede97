"""`safefetch run SCRIPT`."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any, TextIO

from safefetch.cli.exits import Exit, complain
from safefetch.cli.options import add_policy_options, add_upstream_options, policy_from
from safefetch.rules.policy import Policy
from safefetch.rules.text import printable
from safefetch.sandbox import Quotas, Result, Sandbox

_QUOTA_NAMES = [field.name for field in dataclasses.fields(Quotas)]
# The interpreter replaces itself, so the script gets a real __file__, atexit and encoding line.
_LAUNCH = "import os, sys\nos.execv(sys.executable, [sys.executable, *{!r}])"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] script [-- arguments ...]"
    add = parser.add_argument
    add("script", help="a Python file, or - for standard input")
    # With nargs="*", arguments that come after a flag would not be recognised.
    add("arguments", nargs="+", default=[], help="for the script, after --").required = False
    for flags, metavar, summary in (
        (("-i", "--input"), "FILE", "copy this file into the working directory"),
        (("-o", "--output"), "FILE", "save the file of this name that the script writes"),
        (("--read-only",), "PATH", "let the script read this path"),
    ):
        add(*flags, action="append", default=[], type=Path, metavar=metavar, help=summary)
    variable: dict[str, Any] = {"metavar": "NAME=VALUE", "help": "set an environment variable"}
    add("-e", "--env", action="append", default=[], type=parse_variable, **variable)
    add("--python", metavar="PATH", help="the interpreter or virtual environment to run it with")
    add_cgroup_option(parser)
    add_policy_options(parser)
    add_upstream_options(parser)
    add_quota_options(parser)


def add_quota_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("quotas")
    for name in _QUOTA_NAMES:
        group.add_argument(
            _flag(name),
            type=float if name.endswith("_seconds") else int,
            default=getattr(Quotas(), name),
            metavar="N",
            help="default: %(default)s",
        )


def quotas_from(args: argparse.Namespace) -> Quotas:
    return Quotas(**{name: getattr(args, name) for name in _QUOTA_NAMES})


def add_cgroup_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cgroup", metavar="DIR", help="a delegated cgroup v2 directory, or 'self' for our own"
    )


def run(args: argparse.Namespace) -> int:
    quotas = quotas_from(args)
    policy = policy_from(args)
    has_network = args.policy is not None or policy != Policy()
    if has_network and policy.allow_hosts is None:
        raise ValueError("name the hosts that the script may reach with --allow-host ('*' for any)")
    files = _read_inputs(args.script, args.input, quotas.disk_bytes)
    _check_distinct([path.name for path in args.output])
    options = {"env": dict(args.env), "read_only": args.read_only, "cgroup": args.cgroup}
    options |= {"python": args.python, "proxy": args.proxy, "proxy_resolves": args.proxy_resolves}
    with Sandbox(policy if has_network else None, quotas, **options) as box:
        for name, data in files.items():
            box.write_file(name, data)
        result = box.run(_LAUNCH.format([f"./{next(iter(files))}", *args.arguments]))
        _show(result.stdout_bytes, sys.stdout)
        _show(result.stderr.encode(), sys.stderr)
        for message in dict.fromkeys(decision.message for decision in result.refused):
            complain(message)
        if result.ok:
            outputs = {path: box.read_file(path.name) for path in args.output}
            for path, data in outputs.items():
                path.write_bytes(data)
    return _exit_code(result, quotas)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write a variable as NAME=VALUE")
    return name, value


def _read_inputs(script: str, inputs: list[Path], room: int) -> dict[str, bytes]:
    """The files by name, the script first."""
    paths = [Path(script), *inputs]
    names = ["stdin.py" if str(path) == "-" else path.name for path in paths]
    _check_distinct(names)
    files = {}
    for name, path in zip(names, paths, strict=True):
        with open(0, "rb", closefd=False) if str(path) == "-" else path.open("rb") as file:
            pieces = []
            while room >= 0 and (piece := file.read(1 << 20)):
                pieces.append(piece)
                room -= len(piece)
        if room < 0:
            raise ValueError(f"{path} does not fit in the sandbox: raise --disk-bytes")
        files[name] = b"".join(pieces)
    return files


def _check_distinct(names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two files are named {name}, and the sandbox has one folder for them")


def _show(data: bytes, stream: TextIO) -> None:
    if stream.isatty():  # a terminal gets none of the script's escape sequences
        for line in data.decode(errors="replace").splitlines():
            print("\t".join(map(printable, line.split("\t"))), file=stream)
    else:
        stream.buffer.write(data)
    stream.flush()


def _exit_code(result: Result, quotas: Quotas) -> Exit:
    if result.exceeded:
        complain(f"stopped by {_flag(result.exceeded)} {getattr(quotas, result.exceeded)}")
        return Exit.BUDGET
    if result.truncated:  # whoever reads the output must not take it for whole
        complain(f"the output was cut to {_flag('output_bytes')} {quotas.output_bytes}")
        return Exit.BUDGET
    if result.ok:
        return Exit.OK
    code = result.exit_code
    complain(f"the script ended with {f'signal {-code}' if code < 0 else f'exit code {code}'}")
    return Exit.REFUSED if result.refused else Exit.FAILED
