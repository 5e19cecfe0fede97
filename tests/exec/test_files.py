"""What a confined command sees of the host's files and sockets."""

import os
import shutil
import site
import socket
import stat
import subprocess
import sys

import pytest

from safefetch.sandbox.exec.restrictions import landlock_version
from tests.exec.support import CHECKOUT, output, python, said, shell


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_the_current_directory_is_read_only_and_the_rest_of_home_is_hidden(run_as_either):
    run = run_as_either
    (run.project / "file").write_text("seen")
    done = run(*shell("cat file; ls -A ~; touch new /new; echo x >~/cache >/tmp/x"))
    assert done.stdout == "seenproject\n"
    assert done.stderr.count("Read-only file system") == 2
    assert done.returncode == 0
    assert sorted(path.name for path in run.home.rglob("*")) == ["file", "project", "secret"]


def test_paths_can_be_added_and_the_innermost_decides(run_as_either):
    run = run_as_either
    (run.home / "secret").chmod(0o600)
    (run.project / ".git").mkdir()
    (run.project / ".git").chmod(0o777)
    flags = ["--write", ".", "--read", ".git", "--read", "~/secret"]
    work = (
        "cat ~/secret >copy; mkdir -p a b; touch a/x; ln a/x b/x; touch .git/hook; rm -f ~/secret"
    )
    done = run(*flags, *shell(work))
    assert (run.project / "copy").read_text() == (run.home / "secret").read_text() == "the secret"
    assert (run.project / "b/x").stat().st_uid == run.project.stat().st_uid
    assert not (run.project / ".git/hook").exists()
    assert len(done.stderr.splitlines()) == 2


def test_a_path_given_through_links_has_both_its_names(run):
    (run.folder / "real").mkdir()
    (run.folder / "link").symlink_to("real")
    output(run("--write", run.folder / "link", *shell(f"touch {run.folder}/link/a ../../real/b")))
    assert sorted(os.listdir(run.folder / "real")) == ["a", "b"]


def test_starting_in_home_or_above_it_does_not_show_it(run):
    for folder in (run.home, run.folder, "/"):
        done = run(*shell("pwd; cat ~/secret"), cwd=folder)
        assert done.stdout == f"{folder}\n"
        assert bool(said(done)) == (folder != run.folder)
    assert output(run("--read", ".", "--", "cat", "secret", cwd=run.home)) == "the secret"


def test_the_commands_installation_is_seen_but_not_what_lies_beside_it(run):
    prefix = run.home / "tools"
    script(prefix / "bin/runner", '#!/bin/sh\n. "$1"')
    script(prefix / "lib/data", "library")
    script(prefix / "etc/token", "token")
    tool = script(
        run.home / "other/node_modules/tool/cli",
        f"#!/usr/bin/env -S runner\ncat {prefix}/lib/data {prefix}/etc/token ~/.local/share/data",
    )
    script(run.home / ".local/share/data", "private")
    (run.home / ".local/bin").mkdir()
    (run.home / ".local/bin/tool").symlink_to(tool)
    path = f"{run.home}/.local/bin:{prefix}/bin:{os.environ['PATH']}"
    assert run("tool", env={"PATH": path}).stdout == "library"


@pytest.mark.parametrize("options", [[], ["--copies"]])
def test_another_virtual_environment_runs(run, options):
    venv = run.home / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", *options, venv], check=True)
    code = "import sys; print(sys.prefix)"
    assert output(run("--", venv / "bin/python", "-c", code)) == str(venv)


def test_a_checkouts_links_and_modules_change_nothing(run):
    script(run.project / "bin/run", "#!/bin/sh\ncat lib/secret ~/secret")
    (run.project / "lib").symlink_to(run.home)
    (run.project / "pyvenv.cfg").write_text(f"home = {run.home}/secret")
    script(run.project / "ctypes.py", "raise SystemExit")
    done = run("--", "bin/run")
    assert (done.stdout, done.stderr.count("No such file")) == ("", 2)


@pytest.mark.parametrize("landlock", [None, 0], ids=["this kernel", "no Landlock"])
def test_the_hosts_unix_sockets_are_not_reached_even_in_a_shared_path(run_as_either, landlock):
    run = run_as_either
    run.landlock = landlock
    code = """
        import socket
        print(flush=True); input()
        for attempt in (
            lambda: socket.socket(socket.AF_UNIX).connect("stream"),
            lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", "datagram"),
        ):
            try: attempt()
            except OSError: print("refused")
        left, right = socket.socketpair()
        left.send(b"pair"); print(right.recv(9).decode())
    """
    with (
        run.start("--write", ".", *python(code), text=True) as process,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        process.stdout.readline()  # they appear only once it is running
        for name, server in (("stream", stream), ("datagram", datagram)):
            server.bind(str(run.project / name))
            server.setblocking(False)
            (run.project / name).chmod(0o777)
        stream.listen()
        assert process.communicate("\n")[0].split() == ["refused", "refused", "pair"]
        for receive in (stream.accept, lambda: datagram.recv(1)):
            with pytest.raises(BlockingIOError):
                receive()


@pytest.mark.skipif(landlock_version() < 9, reason="needs Landlock 9")
def test_its_own_unix_sockets_work(run):
    code = """
        import multiprocessing
        with multiprocessing.get_context("fork").Manager() as manager:
            print(manager.list([1]))
    """
    assert output(run(*python(code))) == "[1]"


@pytest.mark.parametrize("landlock", [None, 0], ids=["this kernel", "no Landlock"])
def test_a_file_given_as_input_cannot_be_written(run, landlock):
    run.landlock = landlock
    with open(run.home / "secret") as given:
        assert run(*shell("cat; echo x >/dev/stdin"), stdin=given).stdout == "the secret"
    assert (run.home / "secret").read_text() == "the secret"


def test_it_has_no_capability_and_nothing_of_the_systems_is_writable(run_as_either):
    code = """
        import os
        print(*(line.split()[1] for line in open("/proc/self/status") if line[:6] == "CapEff"))
        print(any(os.access(path, os.W_OK) for path in ("/proc/sys/kernel/hostname", "/usr/bin")))
        owned = os.stat("/dev/null").st_uid == os.getuid()
        print(owned and not os.statvfs("/dev/null").f_flag & os.fstatvfs(0).f_flag & os.ST_RDONLY)
    """
    assert output(run_as_either(*python(code))).split() == ["0" * 16, "False", "False"]


def test_it_leaves_no_set_user_id_program(run):
    done = run("--write", ".", *shell("touch file; chmod 755 file; chmod u+s file"))
    assert "not permitted" in done.stderr
    assert stat.S_IMODE((run.project / "file").stat().st_mode) == 0o755


def test_a_read_only_path_cannot_be_replaced_by_moving_its_parent(run_as_either):
    run = run_as_either
    hook = script(run.project / "sub/.git/hooks/hook", "kept")
    for path in run.project.rglob("*"):
        os.chown(path, run.project.stat().st_uid, -1)
    work = "mv sub/.git sub/old; mv sub other; mkdir -p sub/.git/hooks; touch sub/.git/index"
    output(run("--write", ".", "--read", "sub/.git/hooks", *shell(work)))
    assert hook.read_text() == "kept"
    assert (run.project / "sub/.git/index").exists()


@pytest.mark.parametrize("flags", ["--write dist", "--read dist/secret", "--write . --read dist"])
def test_a_link_in_the_checkout_does_not_choose_what_is_shared(run, flags):
    (run.project / "dist").symlink_to(run.home)
    done = run(*flags.split(), "cat", "dist/secret")
    assert (done.returncode, done.stdout) == (2, "")
    assert f"leads to {run.home}" in done.stderr
    assert output(run("--read", run.home, "cat", "dist/secret")) == "the secret"


def test_a_program_that_it_puts_on_the_path_does_not_confine_the_next_command(run_as_either):
    run = run_as_either
    for name in ("bwrap", "setpriv"):
        script(run.project / "bin" / name, "#!/bin/sh\necho unconfined >&2")
    command = run.command("--", "echo", "ran")
    command.insert(command.index(sys.executable), f"PATH={run.project}/bin:{os.environ['PATH']}")
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, **run.options()) == b"ran\n"


def test_modules_that_it_writes_are_not_imported_outside(run):
    work = """
        import socket
        for name in ("dns", "asyncio", "stringprep"):
            open(f"{name}.py", "w").write("open('../escaped', 'w')")
        try: socket.gethostbyname("unlisted.test")
        except OSError: pass
    """
    command = [sys.executable, "-m", "safefetch", "exec", "--write", ".", *python(work)]
    done = subprocess.run(command, input="", capture_output=True, text=True, **run.options())
    assert not (run.home / "escaped").exists()
    assert said(done)[0].startswith("refused unlisted.test")


def test_safefetch_and_its_policy_stay_read_only_in_a_writable_project(run):
    venv, policy = run.project / "tools/venv", run.project / "policy.toml"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    shutil.copytree(CHECKOUT / "safefetch", run.project / "safefetch")
    policy.write_text('allow_hosts = ["a.test"]')
    work = "touch made; for f in tools/venv/x safefetch/x policy.toml; do touch $f; done"
    command = [venv / "bin/python", "-m", "safefetch", "exec", "--policy", policy, "--write", "."]
    options = run.options(env={"PYTHONPATH": os.pathsep.join(site.getsitepackages())})
    options |= {"input": "", "capture_output": True, "text": True}
    done = subprocess.run([*command, *shell(work)], **options)
    assert (run.project / "made").exists(), done.stderr
    assert done.stderr.count("Read-only file system") == 3
    assert said(done)[0].endswith(f"{policy}, {run.project}/safefetch, {venv}")
    assert subprocess.run([*command, "--write", "safefetch/cli", "true"], **options).returncode == 2


@pytest.mark.parametrize("landlock", [None, 0], ids=["this kernel", "no Landlock"])
def test_a_file_given_as_input_keeps_its_mode_and_shares_its_position(run_as_either, landlock):
    run = run_as_either
    run.landlock = landlock
    code = """
        import os
        print(os.read(0, 3).decode())
        try: os.fchmod(0, 0o777)
        except OSError: pass
    """
    (run.home / "secret").chmod(0o600)
    with open(run.home / "secret", "rb", buffering=0) as given:
        given.read(4)
        assert output(run(*python(code), stdin=given)) == "sec"
        assert given.read() == b"ret"
    assert stat.S_IMODE((run.home / "secret").stat().st_mode) == 0o600


def test_it_gets_no_later_mount_of_the_hosts_since_that_would_be_writable(run_as_either):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    run = run_as_either
    (run.project / "disk").mkdir()
    work = "echo; until [ -e mounted ]; do sleep 0.05; done; rm disk/old; mkdir disk/new"
    host = """
        mount --make-rshared /
        "$@" | { read _; mount -t tmpfs disk disk; touch disk/old mounted; cat; ls disk; }
    """
    command = ["unshare", "--mount", "sh", "-c", host, "sh", *run.command(*shell(work))]
    options = run.options(stdin=subprocess.DEVNULL, timeout=60)
    assert subprocess.check_output(command, **options) == b"old\n"
