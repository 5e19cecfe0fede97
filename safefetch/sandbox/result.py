"""What a cell gives back to its caller, and what it leaves for the operator."""

from __future__ import annotations

from dataclasses import dataclass, field

from safefetch import Decision
from safefetch.sandbox.quotas import QuotaName


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The outcome of one cell.

    The output and `exit_code` are chosen by the code that ran, so they are untrusted. The times
    and the decisions are recorded outside the sandbox.
    """

    stdout: str
    stderr: str
    ok: bool
    exceeded: QuotaName | None
    exit_code: int
    state_lost: bool
    cpu_seconds: float
    wall_seconds: float
    allowed: tuple[Decision, ...]
    refused: tuple[Decision, ...]
    stdout_bytes: bytes = field(repr=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditRecord:
    """One cell, without its code or output. `allowed` and `refused` count requests by origin."""

    sandbox: str
    cell: int
    code_sha256: str
    ok: bool
    exceeded: QuotaName | None
    exit_code: int
    state_lost: bool
    cpu_seconds: float
    wall_seconds: float
    output_bytes: int
    allowed: dict[str, int]
    refused: dict[str, int]
