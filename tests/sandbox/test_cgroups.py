"""Finding cgroups on layouts other than this machine's, with plain files for the kernel's.

A machine has one cgroup version, and the other tests use that one for real.
"""

import errno
import os
from pathlib import Path

import pytest

from safefetch.sandbox import SandboxUnavailable, cgroup, hierarchy, systemd_scope

V2 = "30 24 0:26 {} {} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "31 24 0:27 {} {} rw - cgroup cgroup rw,{}\n"


@pytest.mark.parametrize(
    ("mountinfo", "membership", "expected"),
    [
        (V2.format("/", "/cg"), "0::/a.slice/b:c.scope\n", {"": "/cg/a.slice/b:c.scope"}),
        (V2.format("/", r"/my\040cg"), "0::/\n", {"": "/my cg"}),
        (V2.format("/", "/cg"), "0::/../outside\n", {}),
        (V1.format("/pod/1", "/cg", "memory"), "4:memory:/pod/1/app\n", {"memory": "/cg/app"}),
        (V1.format("/pod/1", "/cg", "memory"), "4:memory:/pod/12\n", {}),
        (
            V1.format("/", "/cg", "cpu,cpuacct"),
            "2:cpu,cpuacct:/a\n",
            {"cpu": "/cg/a", "cpuacct": "/cg/a"},
        ),
        ("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n", "0::/\n", {}),
    ],
)
def test_own_cgroups(mountinfo, membership, expected):
    assert hierarchy.own_cgroups(mountinfo, membership) == expected


@pytest.fixture
def service(tmp_path, monkeypatch):
    """A version 2 cgroup that holds this process, and so refuses to enable controllers."""
    monkeypatch.setattr(hierarchy, "_PROC", tmp_path)
    monkeypatch.setattr(systemd_scope, "_RUNNING_MARK", tmp_path / "systemd")
    monkeypatch.delenv(hierarchy.CGROUP_VARIABLE, raising=False)
    (tmp_path / "mountinfo").write_text(V2.format("/", tmp_path))
    (tmp_path / "cgroup").write_text("0::/app.service\n")
    directory = tmp_path / "app.service"
    directory.mkdir()
    (directory / "cgroup.controllers").write_text("cpu io memory pids\n")
    (directory / "cgroup.subtree_control").touch()
    (directory / "cgroup.procs").write_text("123\n")
    write_text = Path.write_text

    def as_the_kernel_does(path, text):
        if path.name == "cgroup.subtree_control":
            if not list(directory.glob("*/cgroup.procs")):
                raise OSError(errno.EBUSY, "busy")
            text = text.replace("+", "")
        return write_text(path, text)

    monkeypatch.setattr(Path, "write_text", as_the_kernel_does)
    return directory


def test_the_application_is_not_moved_unasked(service):
    with pytest.raises(SandboxUnavailable, match=r"not marked as delegated.*Delegate=yes"):
        hierarchy.find(None)
    assert not any(path.is_dir() for path in service.iterdir())


@pytest.mark.parametrize("how", ["argument", "directory", "variable", "systemd"])
def test_a_delegated_cgroup_is_prepared(service, monkeypatch, how):
    if how == "variable":
        monkeypatch.setenv(hierarchy.CGROUP_VARIABLE, " Self\n")
    if how == "systemd":
        monkeypatch.setattr(os, "getxattr", lambda _, name: {"user.delegate": b"1"}[name])
    found = hierarchy.find({"argument": "self", "directory": service}.get(how))
    assert (found.version, set(found.parents.values())) == (2, {str(service)})
    assert (service / "application.safefetch/cgroup.procs").read_text() == "123"
    assert (service / "cgroup.subtree_control").read_text() == "memory pids cpu"

    (service.parent / "cgroup").write_text("0::/app.service/application.safefetch\n")
    assert hierarchy.find(None) == found


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"app.service/cgroup.controllers": "pids"}, "no memory controller"),
        ({"app.service/cgroup.procs": ""}, "could not be moved"),
        ({"mountinfo": ""}, "no cgroup file system"),
        ({"mountinfo": V1.format("/", "/cg", "memory"), "cgroup": "1:memory:/"}, "freezer"),
    ],
)
def test_what_is_missing_is_named(service, files, message):
    for name, text in files.items():
        (service.parent / name).write_text(text)
    with pytest.raises(SandboxUnavailable, match=message):
        hierarchy.find("self")


@pytest.fixture
def systemd(service, monkeypatch):
    """Stand-ins for its programs. `virtual_machine.sh` tries the real ones."""
    folder = service.parent / "systemd"
    folder.mkdir()
    monkeypatch.setattr(systemd_scope, "_PATH", f"{folder}:/usr/bin:/bin")
    monkeypatch.setattr(hierarchy, "_own_scope", hierarchy._OwnScope())

    def install(name, script):
        (folder / name).write_text(f"#!/bin/sh\ncd {service.parent}\n{script}\n")
        (folder / name).chmod(0o755)

    install("systemctl", "echo no")
    install(
        "systemd-run",
        """for word; do case $word in --unit=*) unit=${word#--unit=};; esac; done
        mkdir $unit; echo $unit >>started
        echo memory pids | tee $unit/cgroup.controllers >$unit/cgroup.subtree_control
        read -r _; echo 0::/$unit; exec sh >/dev/null 2>&1""",
    )
    yield install
    if found := hierarchy._own_scope._found:
        found[0].close()


def test_systemd_is_asked_for_one_scope_and_the_application_stays(service, systemd):
    found = hierarchy.find(None)
    assert hierarchy.find(None) == found
    (name,) = (service.parent / "started").read_text().split()
    assert set(found.parents.values()) == {str(service.parent / name)}
    assert not any(path.is_dir() for path in service.iterdir())
    assert found.attaching_scope.attaching_command("child")[-2:] == [name, "/child"]
    (service.parent / "cgroup.procs").touch()
    assert hierarchy.find(None).attaching_scope is None

    found.attaching_scope.close()
    assert (service.parent / name / "cgroup.kill").read_text() == "1\n"
    assert hierarchy.find(None).parents != found.parents


def test_a_unit_that_is_delegated_but_unmarked_is_used(service, systemd):
    systemd("systemctl", "echo yes")
    assert set(hierarchy.find(None).parents.values()) == {str(service)}


def test_a_scope_is_no_way_round_the_applications_limit(service, systemd):
    (service / "cpu.max").write_text("max 100000\n")
    hierarchy.find(None)
    (service / "memory.max").write_text("1000000\n")
    with pytest.raises(SandboxUnavailable, match=r"escape the limit.*Delegate=yes"):
        hierarchy.find(None)


def test_what_systemd_says_in_refusing_is_passed_on(systemd):
    systemd("systemd-run", "echo Failed to connect to bus >&2; exit 1")
    with pytest.raises(SandboxUnavailable, match=r"Failed to connect to bus.*dbus-user-session"):
        cgroup.Cgroup().create(None, 1 << 28, 5)


@pytest.fixture
def interface(service, monkeypatch):
    """The files that appear in each new cgroup beneath `service`."""
    files = dict.fromkeys(("pids.max", "memory.max", "memory.swap.max", "cgroup.freeze"), "") | {
        "cpu.stat": "usage_usec 1500000\nuser_usec 1\n",
        "memory.events": "low 0\nmax 9\noom 3\noom_kill 2\noom_group_kill 0\n",
        "pids.events": "max 4\n",
        "cgroup.procs": "0\n77\n",
    }
    hierarchy.find("self")
    mkdir = os.mkdir

    def with_files(path, mode):
        mkdir(path, mode)
        for name, text in files.items():
            Path(path, name).write_text(text)

    monkeypatch.setattr(os, "mkdir", with_files)
    return files


def test_version_two_limits_and_counters(interface):
    group = cgroup.Cgroup()
    group.create(None, 1 << 28, 5)
    group.freeze()
    (directory,) = map(Path, group.directories)
    written = [(directory / name).read_text() for name, text in interface.items() if not text]
    assert written == ["5", "268435456", "0", "1"]
    assert (group.cpu_seconds(), group.memory_kills(), group.refused_forks()) == (1.5, 2, 4)
    assert group.processes() == {77}
    group.remove()


def test_swap_that_cannot_be_limited_is_refused(interface, monkeypatch):
    del interface["memory.swap.max"]
    monkeypatch.setattr(cgroup, "_has_swap", lambda: True)
    group = cgroup.Cgroup()
    with pytest.raises(SandboxUnavailable, match="swapaccount=1"):
        group.create(None, 1 << 28, 5)
    group.remove()


def test_the_sweep_takes_only_our_own_stale_directories(tmp_path):
    for name in ("safefetch-0123456789abcdef", "safefetch-proxy.service"):
        (tmp_path / name).mkdir()
    cgroup._sweep(str(tmp_path), None)
    assert os.listdir(tmp_path) == ["safefetch-proxy.service"]
