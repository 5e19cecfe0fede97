"""Tells the user what a command was refused, and which flag would allow it."""

from __future__ import annotations

import dataclasses
import shlex
import threading
from collections.abc import Callable

from safefetch.decisions import Decision
from safefetch.errors import Blocked, Reason
from safefetch.rules.policy import Policy
from safefetch.rules.verdicts import check_destination
from safefetch.sandbox.network import MAX_NAMES, WEB_PORTS, url_of

MAX_LINES = 1000

_WHY: dict[str, str] = {
    Reason.HOST_NOT_ALLOWED: "it is not listed",
    Reason.PORT: "that port is not listed",
    Reason.SCHEME: "that scheme is not listed",
    Reason.PRIVATE_ADDRESS: "its address is internal",
    Reason.OWN_ADDRESS: "its address is this machine's",
    Reason.METADATA_ADDRESS: "its address is a cloud metadata service",
    Reason.HOST_DENIED: "it is denied by --deny-host",
    Reason.NETWORK_DENIED: "its address is denied by --deny-network",
    Reason.TUNNEL_SERVER_NAME: "the connection names no site, or one that is not listed",
}
_DENIALS = (Reason.HOST_DENIED, Reason.NETWORK_DENIED)
_INTERNAL = (Reason.PRIVATE_ADDRESS, Reason.OWN_ADDRESS, Reason.METADATA_ADDRESS)


class Refusals:
    """Says each thing once, however often the command retries. Any thread may call it.

    Args:
        policy: The command's policy.
        say: Writes one line for the user.

    Attributes:
        misses_hosts: Whether there were more hosts than `needed_flags` can list.
    """

    def __init__(self, policy: Policy, say: Callable[[str], object]) -> None:
        self._policy, self._say = policy, say
        self._said: set[str] = set()
        self._needed: dict[str, None] = {}
        self.misses_hosts = False
        self._lock = threading.Lock()

    def on_decision(self, decision: Decision) -> None:
        """Report a refusal of the proxy or the name server, and note a host that was let pass."""
        host, port = decision.host, decision.port
        if host is None or not port:
            self.say_once(decision.message)
        elif decision.allowed:
            # A connection that names no site passes only on a port that is listed.
            is_nameless = decision.reason == Reason.TUNNEL_SERVER_NAME
            self._need(_entry(host, port, with_port=is_nameless))
        elif decision.reason == Reason.HOST_NOT_ALLOWED and self._is_listed(host, port):
            self.say_once(decision.message)  # an upstream proxy's, which no flag of ours lifts
        elif decision.reason in _WHY:
            self._refuse(host, port, decision.reason, decision.address)
        else:
            self.say_once(decision.message)

    def on_unanswered(self, host: str, port: int) -> None:
        """Report a connection to a literal address or to a port that has no listener."""
        if not port:
            return
        reason = Reason.PORT if url_of(host, port).address is None else Reason.HOST_NOT_ALLOWED
        if self._refuse(host, port, reason, None):
            self._need(_entry(host, port))

    def needed_flags(self) -> str:
        """The flags that list the hosts which the command reached, or would have reached."""
        with self._lock:
            return " ".join(f"--allow-host {shlex.quote(entry)}" for entry in sorted(self._needed))

    def say_once(self, line: str) -> None:
        with self._lock:
            if line in self._said or len(self._said) > MAX_LINES:
                return
            self._said.add(line)
            is_last = len(self._said) > MAX_LINES
        self._say("further refusals are not shown" if is_last else line)

    def _is_listed(self, host: str, port: int) -> bool:
        listed = self._policy.index.allow_hosts
        return listed is None or listed.matches(url_of(host, port))

    def _need(self, entry: str) -> None:
        with self._lock:
            if len(self._needed) < MAX_NAMES or entry in self._needed:
                self._needed[entry] = None
            else:
                self.misses_hosts = True

    def _refuse(self, host: str, port: int, reason: str, address: str | None) -> bool:
        """Gives whether listing the host is all that it takes."""
        # What the host would meet next, once it was listed, so that one attempt finds every flag.
        later = _refusal_once_listed(self._policy, host, port)
        is_unlisted = reason in (Reason.HOST_NOT_ALLOWED, Reason.PORT, Reason.TUNNEL_SERVER_NAME)
        if is_unlisted and later is not None and later.reason in _WHY:
            reason, address = later.reason, later.address
        with_port = reason in (Reason.PORT, Reason.TUNNEL_SERVER_NAME)
        entry = _entry(host, port, with_port=with_port)
        needs_listing = is_unlisted or not self._is_listed(host, port)  # as in report mode
        flags = [f"--allow-host {shlex.quote(entry)}"] if needs_listing else []
        if reason == Reason.METADATA_ADDRESS and address:
            flags.append(f"--allow-network {address}")
        elif reason in _INTERNAL:
            flags.append(f"--allow-private-host {shlex.quote(entry)}")
        elif reason == Reason.SCHEME:
            flags.append(f"--allow-scheme {'https' if port == 443 else 'http'}")
        remedy = "" if reason in _DENIALS else f". To allow it: {' '.join(flags)}"
        self.say_once(f"refused {entry}: {_WHY[reason]}{remedy}")
        return reason not in (*_DENIALS, *_INTERNAL)


def _entry(host: str, port: int, *, with_port: bool = False) -> str:
    """A policy's entry for this destination. Any port but 80 and 443 must be listed to listen."""
    name = f"[{host}]" if ":" in host else host.removesuffix(".")
    return f"{name}:{port}" if with_port or port not in WEB_PORTS else name


def _refusal_once_listed(policy: Policy, host: str, port: int) -> Blocked | None:
    """What can be known of that with no lookup."""
    listing = dataclasses.replace(policy, allow_hosts=[f"*:{port}"])
    try:
        check_destination(listing, url_of(host, port), is_own=lambda _: False)
    except Blocked as refusal:
        return refusal
    return None
