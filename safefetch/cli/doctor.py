"""`safefetch doctor`."""

from __future__ import annotations

import argparse
import textwrap

from safefetch.cli.exits import Exit
from safefetch.cli.run import add_cgroup_option
from safefetch.rules.text import printable
from safefetch.sandbox.diagnosis import diagnose


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cgroup_option(parser)


def run(args: argparse.Namespace) -> int:
    healthy = True
    for finding in diagnose(args.cgroup):
        healthy &= finding.ok
        head = f"{'ok' if finding.ok else 'FAILED':<7}{finding.subject:<14}"
        lines = textwrap.wrap(
            printable(finding.detail), 78, break_long_words=False, break_on_hyphens=False
        )
        print(head + f"\n{'':{len(head)}}".join(lines), flush=True)
    print("\nThe sandbox works here." if healthy else "\nFix what failed to use the sandbox here.")
    return Exit.OK if healthy else Exit.FAILED
