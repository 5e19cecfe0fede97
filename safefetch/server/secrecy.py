"""Keeps the service out of its own sandboxes' reach: its token's file, and its port."""

from __future__ import annotations

import dataclasses
import ipaddress
import os
from pathlib import Path

from safefetch import Policy
from safefetch.sandbox.remote_protocol import clean_token
from safefetch.server.pool import PoolSettings

MIN_TOKEN_CHARACTERS = 16
_MAX_TOKEN_BYTES = 4096
_MAKE_A_TOKEN = "make one with: openssl rand -hex 32"


def read_token(path: Path, *, on_loopback: bool) -> str:
    """The token in a file. Where others can reach the service, it must be too long to guess."""
    with path.open("rb") as file:
        data = file.read(_MAX_TOKEN_BYTES + 1)
    try:
        if len(data) > _MAX_TOKEN_BYTES:
            raise ValueError(f"the token is over {_MAX_TOKEN_BYTES} bytes")
        token = clean_token(data.decode(errors="replace"))
        if len(token) < MIN_TOKEN_CHARACTERS and not on_loopback:
            raise ValueError(f"the token must have {MIN_TOKEN_CHARACTERS} characters or more")
    except ValueError as error:
        raise ValueError(f"{path}: {error}; {_MAKE_A_TOKEN}") from None
    return token


def check_hidden(path: Path, settings: PoolSettings) -> None:
    """Refuse a secret file that sandboxed code would see. A real sandbox is asked."""
    real = path.resolve()
    spellings = [os.path.abspath(path), str(real)]
    # A shared folder that is reached through a link shows its files under the link's name.
    for shared in map(Path, settings.options.get("read_only", ())):
        if real.is_relative_to(shared.resolve()):
            spellings.append(os.path.abspath(shared / real.relative_to(shared.resolve())))
    unlogged = dataclasses.replace(settings, options={**settings.options, "on_audit": None})
    with unlogged.new_sandbox() as box:
        result = box.run(f"import os; print(any(map(os.path.isfile, {spellings!r})))")
    if not result.ok:
        raise ValueError(f"a trial cell failed: {result.exceeded or result.error}")
    if result.stdout != "False\n":
        raise ValueError(
            f"sandboxed code could read {path}: move it out of the Python environment, the "
            "system's program and library folders, and every --read-only path"
        )


def closed_to_service(policy: Policy, host: str, port: int, *, has_replicas: bool) -> Policy:
    """`policy`, with the service's own port denied wherever an exception could have opened it.

    Without exceptions, every address of this machine and every private one is refused already.
    """
    if not policy.allow_networks and not policy.allow_private_hosts:
        return policy
    if ipaddress.ip_address(host).is_unspecified or has_replicas:
        hosts = ["*"]  # its addresses are many, and change
    else:
        # Linux takes a connection to the unspecified address as one to loopback.
        hosts = [f"[{host}]" if ":" in host else host, "0.0.0.0", "[::]"]
    denied = [*policy.deny_hosts, *(f"{each}:{port}" for each in hosts)]
    return dataclasses.replace(policy, deny_hosts=denied)
