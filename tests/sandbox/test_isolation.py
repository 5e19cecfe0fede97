import errno
import os
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import safefetch
from safefetch.sandbox import Sandbox
from safefetch.sandbox.python_environment import own_environment
from tests.sandbox.support import footprint, output, status

NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid", "user", "uts")


def test_two_sandboxes_cannot_see_each_other(start):
    first, second = start(), start()
    code = """
        import socket, subprocess
        secret = 1
        for path in ('mine', '/tmp/mine', '/dev/shm/mine'): open(path, 'w').close()
        tcp = socket.create_server(('127.0.0.1', 5000))
        unix = socket.socket(socket.AF_UNIX); unix.bind('\\0mine'); unix.listen()
        subprocess.Popen(['sleep', '30'])
    """
    output(first, code)
    look = """
        import glob, os, socket
        print(
            'secret' in dir(),
            [os.path.exists(path) for path in ('mine', '/tmp/mine', '/dev/shm/mine')],
            socket.socket().connect_ex(('127.0.0.1', 5000)) == 0,
            socket.socket(socket.AF_UNIX).connect_ex('\\0mine') == 0,
            len(glob.glob('/proc/[0-9]*')),
        )
    """
    assert output(first, look) == "True [True, True, True] True True 3"
    assert output(second, look) == "False [False, False, False] False False 2"


def test_every_namespace_is_its_own(start):
    code = f"import os\nprint(*(os.readlink('/proc/self/ns/' + n) for n in {NAMESPACES}))"
    seen = [os.readlink(f"/proc/self/ns/{name}") for name in NAMESPACES]
    for box in (start(), start()):
        seen += output(box, code).split()
    assert len(set(seen)) == 3 * len(NAMESPACES)


def test_code_has_no_privilege_as_the_host_sees_it(box):
    before, _ = footprint(box)
    box.run("")
    (interpreter,) = set(footprint(box)[0]) - set(before)
    facts = status(interpreter)
    assert "0" not in facts["Uid"]
    if os.geteuid() == 0:
        assert "0" not in facts["Gid"] + facts["Groups"]
    assert {int(facts[f"Cap{kind}"][0], 16) for kind in ("Inh", "Prm", "Eff", "Bnd", "Amb")} == {0}
    assert (facts["NoNewPrivs"], facts["Seccomp"]) == (["1"], ["2"])


def test_none_of_the_applications_environment(start, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "hunter2")
    box = start(env={"GIVEN": "on purpose"})
    seen = output(box, "import os\nprint(os.environ, open('/proc/self/environ').read())")
    assert "hunter2" not in seen
    assert "'GIVEN': 'on purpose'" in seen
    for pid in footprint(box)[0]:
        assert b"on purpose" not in Path(f"/proc/{pid}/cmdline").read_bytes()


def test_none_of_the_applications_files(box, tmp_path):
    paths = [str(tmp_path), __file__, "/etc/shadow", "/usr/src", "/run", "/sys/kernel"]
    paths += ["/sys/fs/cgroup/cgroup.procs", "/sys/fs/cgroup/memory/tasks"]
    assert output(box, f"import os\nprint(list(filter(os.path.exists, {paths})))") == "[]"


def test_none_of_the_applications_descriptors(start):
    with socket.socket() as held, open(__file__) as file:
        held.set_inheritable(True)
        os.set_inheritable(file.fileno(), True)
        code = """
            import glob, os
            print(*(os.readlink(p)[:4] for p in glob.glob('/proc/self/fd/*') if os.path.lexists(p)))
        """
        assert output(start(), code) == "/dev" + " pipe" * 6


def test_only_the_scratch_space_is_writable(box):
    code = """
        import os
        mounts = [line.split()[4] for line in open('/proc/self/mountinfo')]
        print(*(m for m in mounts if os.path.isdir(m) and not os.statvfs(m).f_flag & os.ST_RDONLY))
    """
    assert output(box, code) == "/tmp /proc"
    assert "Read-only" in box.run("import numpy\nopen(numpy.__path__[0] + '/new', 'w')").stderr


def test_there_is_no_network_without_a_policy(box, origins):
    origin = origins.start()
    assert output(box, "import socket\nprint(socket.if_nameindex())") == "[(1, 'lo')]"
    assert "Refused" in box.run(f"socket.create_connection(('127.0.0.1', {origin.port}))").stderr
    assert "gaierror" in box.run(f"socket.getaddrinfo({origin.name!r}, 80)").stderr
    assert origin.connections == 0


@pytest.mark.parametrize(
    "call",
    [
        "checked(libc.memfd_create(b'x', 0))",
        "socket.socket(socket.AF_VSOCK)",
        "socket.socket(socket.AF_PACKET, socket.SOCK_RAW)",
        "socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_SCTP)",
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)",
        "fcntl.ioctl(0, termios.TIOCGETD, bytes(4))",
        "resource.prlimit(1, resource.RLIMIT_NOFILE)",
        "checked(libc.unshare(0))",
        "checked(libc.shmget(0, 0, 0))",
    ],
)
def test_calls_off_the_allowlist_do_not_exist(box, call):
    code = f"""
        import ctypes, fcntl, os, resource, socket, termios
        libc = ctypes.CDLL(None, use_errno=True)
        def checked(value):
            if value < 0: raise OSError(ctypes.get_errno(), '')
        try: {call}
        except OSError as error: print(error.errno)
    """
    assert output(box, code) == str(errno.ENOSYS)


def test_process_one_is_out_of_a_cells_reach(box):
    assert "PermissionError" in box.run("open('/proc/1/environ')").stderr
    assert not box.run("import os\nfor n in (2, 9, 15, 19): os.kill(1, n)").state_lost
    assert box.run("os._exit(4)").exit_code == 4


def test_read_only_paths_are_shared_and_stay_unchanged(start, tmp_path):
    shared = tmp_path / "a shared folder"
    shared.mkdir()
    shared.chmod(0o777)
    (shared / "data").write_text("facts")
    (tmp_path / "beside").touch()
    box = start(read_only=[shared])
    assert output(box, f"print(open('{shared}/data').read())") == "facts"
    assert "Read-only" in box.run(f"open('{shared}/new', 'w')").stderr
    assert "FileNotFoundError" in box.run(f"open('{tmp_path}/beside')").stderr


def test_a_project_that_is_its_own_virtual_environment_stays_hidden(can_sandbox, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (tmp_path / ".env").write_text("SECRET=1")
    code = "import httpx, os, sys; print(sys.prefix, os.path.exists(sys.prefix + '/.env'))"
    program = f"from safefetch.sandbox import *; print(Sandbox().run({code!r}).stdout, end='')"
    paths = [str(Path(safefetch.__file__).parents[1]), *own_environment().package_folders]
    printed = subprocess.check_output(
        [tmp_path / "bin/python", "-c", program],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        text=True,
    )
    assert printed == f"{tmp_path} False\n"


def test_packages_installed_for_the_user_are_found(monkeypatch):
    monkeypatch.setattr("site.USER_BASE", "/home/a/.local")
    monkeypatch.setattr("site.USER_SITE", "/home/a/.local/lib/site-packages")
    monkeypatch.setattr(sys, "path", ["/app", "/home/a/.local/lib/site-packages"])
    assert own_environment().variables == {"PYTHONUSERBASE": "/home/a/.local"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"env": {"A": "x\0--share-net"}}, ValueError, "bad entry"),
        ({"env": {"A=B": "x"}}, ValueError, "bad entry"),
        ({"env": {"A": 1}}, ValueError, "bad entry"),
        ({"read_only": "/srv"}, TypeError, "must be a list"),
        ({"read_only": ["/"]}, ValueError, "has its own"),
        ({"read_only": ["//tmp/"]}, ValueError, "has its own"),
        ({"read_only": ["/dev/null"]}, ValueError, "has its own"),
        ({"read_only": ["/no/such/folder"]}, FileNotFoundError, "/no/such/folder"),
        ({"quotas": {"processes": 1}}, TypeError, "a Quotas"),
        ({"polcy": None}, TypeError, "polcy"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Sandbox(**options)
