"""`safefetch exec -- COMMAND`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import signal
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from safefetch.cli.exits import Exit, complain
from safefetch.cli.options import add_policy_options, add_upstream_options, policy_from
from safefetch.rules.policy import Policy
from safefetch.rules.text import printable
from safefetch.sandbox.errors import SandboxUnavailable
from safefetch.sandbox.quotas import Quotas

if TYPE_CHECKING:
    from safefetch.sandbox.exec.supervisor import Outcome

NOT_CONFINED = 125  # as env, nice and docker say that the fault is theirs and not the command's

_QUOTAS = {
    "wall_seconds": "time from start to end",
    "cpu_seconds": "CPU time of all its processes (needs a cgroup)",
    "memory_bytes": "memory of all its processes (needs a cgroup)",
    "processes": "processes and threads at once (needs a cgroup)",
    "open_files": "descriptors for each process",
    "disk_bytes": "size of each of its private folders, such as /tmp",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.epilog = (
        "The exit code is the command's own, or 125 if it could not be confined, 126 if it could "
        "not be run, 127 if it was not found and 4 if a quota stopped it."
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")
    for flag, metavar, summary in (
        (("--read",), "PATH", "let it read this path, besides the current directory"),
        (("--write",), "PATH", "let it read and write this path"),
        (("-e", "--env"), "NAME[=VALUE]", "pass this environment variable on, or set it"),
    ):
        add(*flag, action="append", default=[], metavar=metavar, help=summary)
    add(
        "--report-only",
        action="store_true",
        help="allow any public host, and list those that it used as flags",
    )
    add_policy_options(parser)
    add_upstream_options(parser)
    group = parser.add_argument_group("quotas", "There are none unless they are given.")
    for name, summary in _QUOTAS.items():
        kind = float if name.endswith("_seconds") else int
        group.add_argument(_flag(name), type=kind, metavar="N", help=summary)
    group.add_argument("--cgroup", metavar="DIR", help="a delegated cgroup v2 directory, or 'self'")


def run(args: argparse.Namespace) -> int:
    try:
        _exit_as(_confine(args))
    except (OSError, ImportError) as error:
        complain(f"the command was not run: {error}")
    return NOT_CONFINED


def _confine(args: argparse.Namespace) -> Outcome:
    if sys.platform != "linux":
        raise SandboxUnavailable("exec needs Linux: run it in a Linux virtual machine")
    from safefetch.sandbox.exec.deferred_egress import DeferredEgress
    from safefetch.sandbox.exec.job import Job
    from safefetch.sandbox.exec.layout import Layout
    from safefetch.sandbox.exec.refusals import Refusals
    from safefetch.sandbox.exec.streams import write_all
    from safefetch.sandbox.exec.supervisor import Supervisor
    from safefetch.sandbox.network import Network

    def say(line: str) -> None:
        end = supervisor.terminal.line_end if supervisor.terminal and os.isatty(2) else "\n"
        with contextlib.suppress(OSError):  # in one write, so that it splits none of the command's
            write_all(2, f"safefetch: {printable(line)}{end}".encode(errors="replace"))

    arguments = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not arguments:
        raise ValueError("name the command to run, as in: safefetch exec -- npm install")
    policy, quotas = _policy(args), _quotas(args)
    job = Job(
        arguments=arguments,
        layout=Layout(arguments[0], args.read, args.write, args.policy),
        network=Network(policy),
        variables=_variables(args.env),
        quotas=quotas,
        cgroup=args.cgroup,
    )
    refusals = Refusals(policy, say)
    options = {name: getattr(args, name) for name in ("report_only", "proxy", "proxy_resolves")}
    egress = DeferredEgress(job.network, refusals.on_decision, refusals.say_once, **options)
    supervisor = Supervisor(job, egress, refusals.on_unanswered)
    if job.layout.hides_directory:
        say(f"the current directory, {job.layout.directory}, is hidden: share paths with --read")
    outcome = supervisor.run()
    if outcome.exceeded:
        say(f"stopped by {_flag(outcome.exceeded)} {quotas[outcome.exceeded]}")
    if outcome.exit_code > 0 and (kept := job.layout.kept_read_only):
        say(f"these were read-only, since safefetch itself uses them: {', '.join(kept)}")
    if args.report_only:
        flags = refusals.needed_flags()
        say(f"this run needed: {flags}" if flags else "this run needed no hosts")
        if refusals.misses_hosts:
            say("it needed more hosts than can be listed: use a wildcard")
    return outcome


def _policy(args: argparse.Namespace) -> Policy:
    """As for any command, but a host that is named nowhere is refused."""
    policy = policy_from(args)
    if policy.allow_hosts is None:
        return dataclasses.replace(policy, allow_hosts=policy.allow_private_hosts)
    return policy


def _quotas(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in _QUOTAS if getattr(args, name) is not None}
    Quotas(**given)  # which checks them
    return given


def _variables(entries: list[str]) -> dict[str, str]:
    variables = {}
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not name or "," in name or name != name.strip():
            raise ValueError(f"--env takes one NAME or NAME=VALUE, not {name!r}")
        if equals or name in os.environ:
            variables[name] = value if equals else os.environ[name]
    return variables


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _exit_as(outcome: Outcome) -> NoReturn:
    """End as the command did, at once: the proxy may still be loading on another thread."""
    import resource

    code = Exit.BUDGET if outcome.exceeded else outcome.exit_code
    if code < 0:  # a shell stops a loop only if its command really died of Ctrl-C
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code if code >= 0 else 128 - code)
