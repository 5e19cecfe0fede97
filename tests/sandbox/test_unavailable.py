"""When a part is missing nothing runs, nothing is left, and the message names the fix."""

import builtins
import os
import subprocess
import sys

import pytest

from safefetch.cli import main
from safefetch.errors import MissingExtra
from safefetch.sandbox import Sandbox, SandboxUnavailable, command, diagnosis, seccomp
from tests.sandbox.support import children, ordinary_user


@pytest.fixture
def fake_bubblewrap(can_sandbox, tmp_path, monkeypatch):
    def install(message):
        script = tmp_path / "bwrap"
        script.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit\necho "{message}" >&2; exit 1')
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))

    return install


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "AppArmor"),
        ("bwrap: setting up uid map: Permission denied", "AppArmor"),
        ("bwrap: No permissions to create new namespace", "seccomp=unconfined"),
        ("bwrap: Can't mount proc on /newroot/proc: Operation not permitted", "systempaths"),
        ("bwrap: Unknown option --disable-userns", "bubblewrap 0.8 or later"),
        ("bwrap: execvp /venv/bin/python: Permission denied", "readable by all"),
        ("", "safefetch doctor"),
    ],
)
def test_a_failed_start_names_the_fix(fake_bubblewrap, message, fix, capsys):
    fake_bubblewrap(message)
    before = children(os.getpid())
    with pytest.raises(SandboxUnavailable, match=fix) as caught:
        Sandbox().run("print(1)")
    assert message in str(caught.value)
    assert children(os.getpid()) <= before
    assert main(["doctor"]) == 1
    assert fix in " ".join(capsys.readouterr().out.split())


def test_without_bubblewrap(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(command, "SYSTEM_PATH", str(tmp_path))
    with pytest.raises(SandboxUnavailable, match="apt install bubblewrap"):
        Sandbox().run("")
    failed = [finding.subject for finding in diagnosis.diagnose(str(tmp_path)) if not finding.ok]
    assert {"bubblewrap", "cgroup"} <= set(failed)


def test_an_ordinary_user_without_a_delegated_cgroup(can_sandbox):
    if os.geteuid() != 0:
        pytest.skip("only root can take a cgroup away from a user")
    program = "from safefetch.sandbox import Sandbox; print(Sandbox().run('print(1)'))"
    with ordinary_user(delegated=False) as prefix:
        arguments = [*prefix, sys.executable, "-c", program]
        done = subprocess.run(arguments, cwd="/", capture_output=True, text=True)
    assert done.stdout == ""
    assert "SandboxUnavailable: no cgroup" in done.stderr
    assert "Delegate=yes" in done.stderr


@pytest.mark.parametrize(
    ("failure", "error", "fix"),
    [
        (ModuleNotFoundError(name="pyseccomp"), MissingExtra, r"\[sandbox\]"),
        (RuntimeError("Unable to find libseccomp"), SandboxUnavailable, "libseccomp2"),
    ],
)
def test_without_seccomp(monkeypatch, failure, error, fix):
    real = builtins.__import__

    def without(name, *rest, **options):
        if name == "pyseccomp":
            raise failure
        return real(name, *rest, **options)

    monkeypatch.setattr(builtins, "__import__", without)
    with pytest.raises(error, match=fix):
        seccomp.program.__wrapped__()


def test_root_takes_an_id_that_its_namespace_maps(monkeypatch, tmp_path):
    uid_map = tmp_path / "uid_map"
    monkeypatch.setattr(command, "_UID_MAP", uid_map)
    monkeypatch.setattr(os, "getresuid", lambda: (1000, 1000, 0))
    uid_map.write_text("0 0 4294967295\n")
    assert command.unprivileged_id() > 1 << 30
    uid_map.write_text("   0 1000 1\n   1 100000 65536\n")
    assert 65_000 < command.unprivileged_id() < 65_534
    uid_map.write_text("0 0 1\n")
    with pytest.raises(SandboxUnavailable, match="no other user"):
        command.unprivileged_id()


def test_another_system(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SandboxUnavailable, match="needs Linux"):
        Sandbox().run("")
    assert [finding.ok for finding in diagnosis.diagnose()] == [False]


@pytest.mark.parametrize("subject", ["disk_bytes", "egress"])
def test_the_doctor_reports_what_does_not_hold(can_sandbox, monkeypatch, subject):
    monkeypatch.setattr(diagnosis, "_TRIALS", {"disk_bytes": (4096, "pass")})
    monkeypatch.setattr(diagnosis, "_UNLISTED_REQUEST", "pass")
    assert {finding.subject: finding.ok for finding in diagnosis.diagnose()}[subject] is False
