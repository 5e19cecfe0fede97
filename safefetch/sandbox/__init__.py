"""Run untrusted Python in a fresh, unprivileged sandbox whose only way out is the proxy."""

from typing import TYPE_CHECKING

from safefetch.lazy import lazy_names
from safefetch.sandbox.errors import SandboxError, SandboxUnavailable

if TYPE_CHECKING:
    from safefetch.sandbox.async_sandbox import AsyncSandbox
    from safefetch.sandbox.output import Output
    from safefetch.sandbox.quotas import Quotas
    from safefetch.sandbox.remote import RemoteSandbox
    from safefetch.sandbox.remote_async import AsyncRemoteSandbox
    from safefetch.sandbox.remote_protocol import SandboxExpired, ServiceBusy
    from safefetch.sandbox.result import AuditRecord, Result
    from safefetch.sandbox.sandbox import Sandbox
else:
    __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "async_sandbox": "AsyncSandbox",
            "output": "Output",
            "quotas": "Quotas",
            "remote": "RemoteSandbox",
            "remote_async": "AsyncRemoteSandbox",
            "remote_protocol": "SandboxExpired ServiceBusy",
            "result": "AuditRecord Result",
            "sandbox": "Sandbox",
        },
    )

__all__ = [
    "AsyncRemoteSandbox",
    "AsyncSandbox",
    "AuditRecord",
    "Output",
    "Quotas",
    "RemoteSandbox",
    "Result",
    "Sandbox",
    "SandboxError",
    "SandboxExpired",
    "SandboxUnavailable",
    "ServiceBusy",
]
