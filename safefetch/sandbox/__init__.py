"""Run untrusted Python in a fresh, unprivileged sandbox whose only way out is the proxy."""

from safefetch.sandbox.async_sandbox import AsyncSandbox
from safefetch.sandbox.errors import SandboxError, SandboxUnavailable
from safefetch.sandbox.output import Output
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.result import AuditRecord, Result
from safefetch.sandbox.sandbox import Sandbox

__all__ = [
    "AsyncSandbox",
    "AuditRecord",
    "Output",
    "Quotas",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxUnavailable",
]
