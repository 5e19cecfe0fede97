"""The keyword arguments of `Sandbox` and `AsyncSandbox`, checked before anything starts."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypedDict

from safefetch import Policy, PolicyError
from safefetch.decisions import OnDecision
from safefetch.sandbox.files import WORKING_DIRECTORY
from safefetch.sandbox.quotas import Quotas
from safefetch.sandbox.result import AuditRecord
from safefetch.settings import ProxySetting, Resolver

if TYPE_CHECKING:
    from safefetch.proxy import Limits

Path = str | os.PathLike[str]


class SandboxOptions(TypedDict, total=False):
    """The keywords of `Sandbox` and `AsyncSandbox`.

    Attributes:
        python: Another interpreter or virtual environment than the application's.
        preload: Modules to import as the sandbox starts.
        env: Environment variables to set inside.
        read_only: More of the host's paths to show, each at its own path.
        cgroup: A delegated cgroup v2 directory, or "self".
        resolver: A function from a host name to its addresses, in place of the system's.
        proxy: An upstream proxy to connect through.
        proxy_resolves: Whether that proxy is sent names rather than addresses.
        proxy_limits: Replaces the limits of the sandbox's own proxy.
        on_decision: Called on another thread with each allow or refusal.
        on_audit: Called with each cell's `AuditRecord`.
    """

    python: Path | None
    preload: Sequence[str]
    env: Mapping[str, str]
    read_only: Collection[Path]
    cgroup: Path | None
    resolver: Resolver | None
    proxy: ProxySetting | None
    proxy_resolves: bool
    proxy_limits: Limits | None
    on_decision: OnDecision | None
    on_audit: Callable[[AuditRecord], object] | None


@dataclass(kw_only=True)
class SandboxSettings:
    policy: Policy | None
    quotas: Quotas
    python: Path | None = None
    preload: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    read_only: Collection[Path] = ()
    cgroup: Path | None = None
    resolver: Resolver | None = None
    proxy: ProxySetting | None = None
    proxy_resolves: bool = False
    proxy_limits: Limits | None = None
    on_decision: OnDecision | None = None
    on_audit: Callable[[AuditRecord], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.quotas, Quotas) or not isinstance(self.policy, Policy | None):
            raise TypeError("policy must be a Policy or None, and quotas a Quotas")
        if self.policy is not None and self.policy.allow_hosts is None:
            raise PolicyError(
                "a sandbox's policy needs allow_hosts: list the hosts that its code may reach, "
                'write ["*"] for any public host, or give no policy for no network'
            )
        for name in ("on_audit", "on_decision"):
            if inspect.iscoroutinefunction(getattr(self, name)):
                raise TypeError(f"{name} must be a plain function: nothing would await it")
        self.env = dict(self.env)
        for name, value in self.env.items():
            are_text = isinstance(name, str) and isinstance(value, str)
            if not are_text or not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env has a bad entry, {name!r}: it takes names and text values")
        for name in ("read_only", "preload"):
            if isinstance(single := getattr(self, name), str | os.PathLike):
                raise TypeError(f"{name} must be a list; write [{single!r}]")
        self.preload = list(self.preload)
        for name in self.preload:
            if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
                raise ValueError(f"preload takes the names of modules, not {name!r}")
        self.shared_paths = [_shareable(path) for path in self.read_only]


def _shareable(given: Path) -> str:
    path = "/" + os.path.abspath(given).lstrip("/")
    os.stat(path)
    for spelling in (path, os.path.realpath(path)):
        top = spelling.split("/")[1]
        if spelling in ("/", "/tmp", WORKING_DIRECTORY, "/etc") or top in ("dev", "proc", "sys"):
            raise ValueError(f"read_only cannot hold {path}: the sandbox has its own")
    return path
