"""Turns what a sandbox said as it failed to start into the fix."""

from __future__ import annotations

from safefetch.rules.text import printable
from safefetch.sandbox.command import INSTALL_BUBBLEWRAP
from safefetch.sandbox.errors import SandboxUnavailable
from safefetch.sandbox.hierarchy import FIX as CGROUP_FIX

_APPARMOR = (
    "Ubuntu 23.10 and later let only programs with an AppArmor profile use user namespaces. Put "
    "'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' in "
    "/etc/apparmor.d/bwrap and run 'apparmor_parser -r /etc/apparmor.d/bwrap'"
)
_NAMESPACES = (
    "User namespaces are needed. On a host, set the sysctl user.max_user_namespaces above 0, and "
    "kernel.unprivileged_userns_clone to 1 where it exists. In Docker, run as an ordinary user "
    "with --security-opt seccomp=unconfined --security-opt apparmor=unconfined, or --privileged"
)
_PROC = (
    "A container's masked paths keep /proc from being mounted: in Docker add --security-opt "
    "systempaths=unconfined, and in Kubernetes set procMount: Unmasked"
)
_READABLE = (
    "A sandbox that root starts runs as another user, so the interpreter and its packages must be "
    "readable by all (chmod -R a+rX). Libraries outside the usual folders go in read_only"
)
_BY_SYMPTOM = (
    (("Unknown option",), INSTALL_BUBBLEWRAP.capitalize()),
    (("safefetch-sandbox:",), CGROUP_FIX),
    (("RTM_NEWADDR", "uid map"), _APPARMOR),
    (("mount proc", "max_user_namespaces: Read-only"), _PROC),
    (("namespace", "make / slave", "pivot_root", "setpriv:"), _NAMESPACES),
    (("Permission denied", "execvp", "shared libraries", "encodings"), _READABLE),
)


def failed_start(output: str) -> SandboxUnavailable:
    said = printable(" ".join(output.split())[-500:]) or "it gave no reason"
    fixes = (fix for symptoms, fix in _BY_SYMPTOM if any(text in output for text in symptoms))
    fix = next(fixes, "'safefetch doctor' checks what this machine can enforce")
    return SandboxUnavailable(f"the sandbox did not start ({said}). {fix}")
