"""The proxy's TOML file: a policy file that may also hold clients, limits and an upstream."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safefetch.errors import PolicyError
from safefetch.proxy.access import Access, Client
from safefetch.proxy.limits import Limits
from safefetch.rules.policy import Policy, check_keys
from safefetch.rules.text import printable

T = TypeVar("T")

_POLICY_KEYS = [field.name for field in fields(Policy)]
_TOP_KEYS = ["report_only", "clients", "limits", "proxy", "proxy_env", "proxy_resolves"]
_CLIENT_KEYS = ["report_only", "secret_env", "secret_file"]
_KINDS = {bool: "true or false", str: "a string", dict: "a table"}
_MAX_SECRET_CHARACTERS = 4096


class Config(NamedTuple):
    access: Access
    limits: Limits


def parse_config(
    table: Mapping[str, Any],
    directory: Path = Path(),
    adjust: Callable[[Policy], Policy] = lambda policy: policy,
) -> Config:
    """Raises `PolicyError`. Secret files are relative to `directory`.

    `adjust` changes the top-level policy before clients inherit from it.
    """
    check_keys(table, _POLICY_KEYS + _TOP_KEYS)
    policy = adjust(Policy.from_mapping(_policy_part(table)))
    report_only = _get(table, "report_only", False)
    clients = []
    for name, entry in _get(table, "clients", dict[str, Any]()).items():
        with _within(f"[clients.{printable(name, limit=70)}]"):
            clients.append(_client(name, entry, policy, report_only, directory))
    limits = _get(table, "limits", dict[str, Any]())
    with _within("[limits]"):
        check_keys(limits, [field.name for field in fields(Limits)])
        checked_limits = Limits(**limits)
    access = Access(
        policy,
        tuple(clients),
        report_only,
        proxy=_upstream(table),
        proxy_resolves=_get(table, "proxy_resolves", False),
        named_only="clients" in table and not clients,
    )
    return Config(access, checked_limits)


def _client(name: str, entry: object, base: Policy, report_only: bool, directory: Path) -> Client:
    if not isinstance(entry, dict):
        raise PolicyError("it must be a table")
    if "secret" in entry:
        raise PolicyError("a secret does not belong in this file; use secret_env or secret_file")
    check_keys(entry, _POLICY_KEYS + _CLIENT_KEYS)
    own = replace(base, **_policy_part(entry))
    policy = replace(  # a deny always wins, so a client can only add to those at the top
        own,
        deny_hosts=[*base.deny_hosts, *own.deny_hosts],
        deny_networks=[*base.deny_networks, *own.deny_networks],
    )
    return Client(name, _secret(entry, directory), policy, _get(entry, "report_only", report_only))


def _secret(entry: Mapping[str, Any], directory: Path) -> str:
    if ("secret_env" in entry) == ("secret_file" in entry):
        raise PolicyError("it needs either secret_env or secret_file")
    if "secret_env" in entry:
        return _from_environment(entry, "secret_env")
    path = directory / _get(entry, "secret_file", "")
    try:
        with open(path, encoding="utf-8-sig") as file:
            secret = file.read(_MAX_SECRET_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", "it is not a file of UTF-8 text")
        raise PolicyError(f"cannot read {printable(str(path), limit=300)}: {why}") from None
    if len(secret) > _MAX_SECRET_CHARACTERS or "\n" in secret.strip():
        raise PolicyError(f"a secret is one line of at most {_MAX_SECRET_CHARACTERS} characters")
    return secret.strip()


def _upstream(table: Mapping[str, Any]) -> str | None:
    if "proxy_env" not in table:
        return _get(table, "proxy", "") if "proxy" in table else None
    if "proxy" in table:
        raise PolicyError("give proxy or proxy_env, not both")
    return _from_environment(table, "proxy_env")


def _from_environment(table: Mapping[str, Any], key: str) -> str:
    # The name is not repeated: a common slip is to put the secret itself there.
    value = os.environ.get(_get(table, key, ""), "").strip()
    if not value:
        raise PolicyError(f"the environment variable that {key} names is not set, or is empty")
    return value


def _policy_part(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key: table[key] for key in _POLICY_KEYS if key in table}


def _get(table: Mapping[str, Any], key: str, default: T) -> T:
    value = table.get(key, default)
    if not isinstance(value, type(default)):
        raise PolicyError(f"{key} must be {_KINDS[type(default)]}")
    return value


@contextmanager
def _within(section: str) -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise PolicyError(f"{section}: {error}") from None
