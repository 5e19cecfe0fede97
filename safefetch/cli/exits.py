"""Exit codes, and the one line that goes with a failure."""

from __future__ import annotations

import sys
from enum import IntEnum

import httpx

from safefetch.errors import Blocked, BudgetExceeded
from safefetch.rules.text import printable


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    REFUSED = 3
    BUDGET = 4
    NETWORK = 5


def exit_code_for(error: Exception) -> Exit:
    match error:
        case BudgetExceeded():
            return Exit.BUDGET
        case Blocked():
            return Exit.REFUSED
        case ValueError() | httpx.LocalProtocolError():
            return Exit.USAGE
        case httpx.RequestError():
            return Exit.NETWORK
    return Exit.FAILED


def complain(message: str) -> None:
    print(f"safefetch: {printable(message)}", file=sys.stderr)
