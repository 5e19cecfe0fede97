"""Process 1 of a confined command. `confinement` is the other half of its protocol.

It sends out sockets of its network, restricts itself as it is told, starts the command, passes
signals on and reports each time the command stops or ends. When it exits, the kernel kills
whatever is left. It exits when the command ends, its time is up, or the supervisor has gone.

The supervisor sends this module's code in, so it imports nothing of safefetch, and nothing slow.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import fcntl
import marshal
import os
import resource
import select
import struct
import termios
import time

TYPE_CHECKING = False  # importing typing would add a third to our start
if TYPE_CHECKING:
    from typing import Any

# The supervisor sends one of these, and a signal number, in two bytes.
TO_COMMAND, TO_GROUP, TO_FOREGROUND = range(3)
# We send a wait status, or this.
TIME_IS_UP = -1
STATUS = struct.Struct("i")

_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_LANDLOCK_RULE_PATH_BENEATH = 1
_libc = ctypes.CDLL(None, use_errno=True)


def main(control: int, socket_kinds: list[tuple[int, int]]) -> None:
    # From here on the command cannot reach this process's memory or descriptors through /proc.
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    channel = _socket.socket(fileno=control)
    os.set_inheritable(control, False)
    send_descriptors(channel, socket_kinds)
    _, ancillary, _, _ = channel.recvmsg(1, 64)
    if not ancillary:
        return
    with open(STATUS.unpack(ancillary[0][2])[0], "rb") as file:
        orders = marshal.loads(file.read())
    restrict_files(orders["handled_rights"], orders["granted_rights"])
    restrict_system_calls(orders["seccomp"])
    terminal = orders["terminal"]
    if terminal is not None:
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        os.set_inheritable(terminal, False)
    inputs = reopen_input(orders["streams"][0], orders["input_file"])
    children = watch_children()
    command = start(orders)
    channel.send(b"\0")
    supervise(channel, children, command, terminal, orders["wall_seconds"])
    if inputs:  # whoever reads the caller's input next goes on where the command stopped
        copy_position(*inputs)


def call(function: str, *arguments: object) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def send_descriptors(channel: _socket.socket, kinds: list[tuple[int, int]]) -> None:
    """Send out our mount namespace, and then an unbound socket of each kind."""
    made = [_socket.socket(*kind) for kind in kinds]
    mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    packed = struct.pack(f"{len(made) + 1}i", mounts, *(each.fileno() for each in made))
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
    os.close(mounts)
    for each in made:
        each.close()


def restrict_files(handled: int, granted: dict[str, int]) -> None:
    """Have Landlock refuse the `handled` rights, except as `granted` beneath each path."""
    if not handled:
        return
    ruleset = call("syscall", LANDLOCK_CREATE_RULESET, struct.pack("Q", handled), 8, 0)
    for path, rights in granted.items():
        beneath = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", rights, beneath)
        try:
            call("syscall", _LANDLOCK_ADD_RULE, ruleset, _LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        except OSError as error:
            if error.errno != errno.EBADFD:  # a pipe or a socket, which Landlock leaves alone
                raise
        os.close(beneath)
    call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def restrict_system_calls(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0)


def reopen_input(stream: int, path: str | None) -> tuple[int, int] | None:
    """Put the file at `path` in place of `stream`. Gives descriptors of the new and the old."""
    if path is None:
        return None
    new, old = os.open(path, os.O_RDONLY), os.dup(stream)
    copy_position(old, new)
    os.dup2(new, stream)
    return new, old


def copy_position(source: int, target: int) -> None:
    try:
        os.lseek(target, os.lseek(source, 0, os.SEEK_CUR), os.SEEK_SET)
    except OSError:  # some of the kernel's own files have none
        return


def watch_children() -> int:
    """A descriptor that becomes readable when a child changes. No other signal reaches us."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    _signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    _signal.signal(_signal.SIGTTOU, _signal.SIG_IGN)  # so that we can hand the terminal over
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    return readable


def start(orders: dict[str, "Any"]) -> int:
    """Start the command in a process group of its own. It alone keeps the caller's streams."""
    started, starting = os.pipe()
    if (command := os.fork()) == 0:
        try:
            become_command(orders)
        except OSError as error:
            os.write(2, b"safefetch: %s: %s\n" % (orders["shown"], str(error.strerror).encode()))
            os._exit(127 if error.errno == errno.ENOENT else 126)
        finally:
            os._exit(126)
    for descriptor in {starting, *orders["streams"]} - {None, orders["terminal"]}:
        os.close(descriptor)
    os.read(started, 1)  # after which its group exists, and its signals are its own
    os.close(started)
    return command


def become_command(orders: dict[str, "Any"]) -> None:
    os.setpgid(0, 0)
    if orders["is_foreground"]:
        os.tcsetpgrp(orders["terminal"], os.getpid())
    for number, stream in enumerate(orders["streams"]):
        if stream is None:
            stream = os.open(os.devnull, os.O_RDWR)
        os.dup2(stream, number)
        os.set_inheritable(stream, False)
    for number in set(range(1, 32)) - {_signal.SIGKILL, _signal.SIGSTOP}:
        _signal.signal(number, _signal.SIG_IGN if number in orders["ignored"] else _signal.SIG_DFL)
    for kind, limit in orders["limits"].items():
        hard = resource.getrlimit(kind)[1]
        granted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (granted, granted))
    os.execvpe(orders["arguments"][0], orders["arguments"], orders["environment"])


def supervise(
    channel: _socket.socket, children: int, command: int, terminal: int, seconds: float | None
) -> None:
    # The deadline is kept here, since the supervisor stops when the command does.
    deadline = seconds and time.monotonic() + seconds
    poller = select.poll()
    for descriptor in (channel.fileno(), children):
        poller.register(descriptor, select.POLLIN)
    while True:
        if deadline and time.monotonic() >= deadline:
            channel.send(STATUS.pack(TIME_IS_UP))
            return
        wait = deadline and min(max(deadline - time.monotonic(), 0), 3600) * 1000
        for descriptor, _ in poller.poll(wait):
            if descriptor == children:
                os.read(children, 4096)
                if reap(channel, command):
                    return
            elif request := channel.recv(2):
                pass_on(request[0], request[1], command, terminal)
            else:
                return


def reap(channel: _socket.socket, command: int) -> bool:
    """Collect orphans, and report on the command. Gives whether it has ended."""
    while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
        if changed[0] == command:
            if not os.WIFSTOPPED(changed[1]):
                channel.send(STATUS.pack(changed[1]))
                return True
            try:  # never waits, or a command that stops often could hold off the deadline
                channel.send(STATUS.pack(changed[1]), _socket.MSG_DONTWAIT)
            except BlockingIOError:
                continue
    return False


def pass_on(target: int, number: int, command: int, terminal: int) -> None:
    try:
        if target == TO_COMMAND:
            os.kill(command, number)
            return
        group = os.getpgid(command)
        # Unless the command has given the terminal to a job of its own, as a shell does.
        if target == TO_FOREGROUND and os.tcgetpgrp(terminal) == os.getpid():
            os.tcsetpgrp(terminal, group)
        os.killpg(group, number)
    except OSError:  # it has just ended, or has left our session
        return
