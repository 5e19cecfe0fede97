"""What to confine: the command, the user that it runs as, and the variables that it gets."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from safefetch.sandbox import command
from safefetch.sandbox.exec.layout import Layout
from safefetch.sandbox.network import Network

_HARMLESS_VARIABLES = (
    *("PATH", "TERM", "COLORTERM", "COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR"),
    *("LANG", "LANGUAGE", "TZ"),
)
_LOCALE_CATEGORIES = "ALL COLLATE CTYPE MESSAGES MONETARY NUMERIC TIME"


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to run, what it may see, and what it may use.

    Attributes:
        variables: Those that it gets besides the harmless few and the proxy's.
        quotas: Values for some of the fields of `Quotas`. The rest have no limit.
    """

    arguments: Sequence[str]
    layout: Layout
    network: Network
    variables: Mapping[str, str] = field(default_factory=dict)
    quotas: Mapping[str, Any] = field(default_factory=dict)
    cgroup: str | None = None

    @property
    def user(self) -> int:
        """Whom the command runs as, seen from outside."""
        return self.layout.owner[0] if self.layout.owner else os.getuid()

    @property
    def ids(self) -> tuple[int, int]:
        """Its user and group inside. Never root's, or programs such as tar would try to chown."""
        return self.layout.owner or ((os.getuid(), os.getgid()) if self.user else (1000, 1000))

    def made_up_files(self) -> dict[str, str]:
        """The files of /etc that it has its own of, by path."""
        name, (uid, gid) = self._user_name(), self.ids
        account = f"{name}:x:{uid}:{gid}::{self.layout.home}:/bin/sh"
        return {
            "/etc/passwd": f"root:x:0:0::/:/bin/sh\n{account}\n",
            "/etc/group": f"root:x:0:\n{name}:x:{gid}:\n",
            "/etc/hosts": command.HOSTS,
            **self.network.files,
        }

    def environment(self) -> dict[str, str]:
        harmless = (*_HARMLESS_VARIABLES, *(f"LC_{name}" for name in _LOCALE_CATEGORIES.split()))
        return {
            "PATH": command.SYSTEM_PATH,
            **{name: os.environ[name] for name in harmless if name in os.environ},
            **dict.fromkeys(("USER", "LOGNAME"), self._user_name()),
            "HOME": self.layout.home,
            "PWD": self.layout.directory,
            "TMPDIR": self.layout.temporary_directory,
            **self.network.variables,
            **self.variables,
        }

    def _user_name(self) -> str:
        with contextlib.suppress(KeyError):
            if self.user:
                return pwd.getpwuid(self.user).pw_name
        return "sandbox"
