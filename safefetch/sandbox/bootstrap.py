"""Process 1 of a sandbox. `jail` is its other half.

It forks the interpreter that runs cells, whose code is in `inside`, and forks a new one when asked
after that one has gone. It never runs a cell itself.

The supervisor sends this module's code in, so safefetch need not be importable inside. Every
import is paid for at each start: `socket` and `signal` would add a third, for their enums.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import marshal
import os
import resource
import struct

_PR_SET_DUMPABLE = 4
_WORKING_DIRECTORY = "/tmp/sandbox.work"
_prctl = ctypes.CDLL(None).prctl


def main(
    descriptors: list[int],
    open_files: int,
    socket_kinds: list[tuple[int, int]],
    program: tuple[bytes, tuple[object, ...]],
) -> None:
    handover, *pipes = descriptors
    revive, exits, requests, replies = renumber(pipes)
    # From here on a cell cannot reach this process's memory or descriptors through /proc.
    _prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    reset_signals()
    os.umask(0o022)
    make_folders()
    hand_over(handover, socket_kinds)
    while os.read(revive, 1):
        if (interpreter := os.fork()) == 0:
            os.close(revive)
            os.close(exits)
            become_interpreter(open_files)
            run_program(program, renumber([requests, replies]))
        exit_code = reap(interpreter)
        make_folders()
        os.write(exits, struct.pack("!h", exit_code))


def make_folders() -> None:
    """Also after each interpreter, whose cells may have emptied /tmp."""
    for folder in (_WORKING_DIRECTORY, "/tmp/sandbox.home", "/tmp/sandbox.shm"):
        try:
            os.mkdir(folder)
        except OSError:
            continue


def renumber(descriptors: list[int]) -> list[int]:
    """Move descriptors to low numbers that no program started by a cell inherits."""
    moved = []
    for descriptor in descriptors:
        moved.append(os.dup(descriptor))
        os.close(descriptor)
    return moved


def reset_signals() -> None:
    """Undo what the application left ignored or blocked. Process 1 then receives none."""
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    for number in range(1, 32):
        if number not in (_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)


def hand_over(handover: int, socket_kinds: list[tuple[int, int]]) -> None:
    """Send out the scratch file system and sockets of our network, and keep none of them."""
    descriptors = [os.open("/tmp", os.O_RDONLY | os.O_DIRECTORY)]
    descriptors += [_socket.socket(*kind).detach() for kind in socket_kinds]
    packed = struct.pack(f"{len(descriptors)}i", *descriptors)
    channel = _socket.socket(fileno=handover)
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
    channel.close()
    for descriptor in descriptors:
        os.close(descriptor)


def reap(interpreter: int) -> int:
    """Collect orphans until the interpreter ends, then end all it left. Gives its exit code."""
    while (ended := os.wait())[0] != interpreter:
        pass
    try:
        if os.getpid() == 1:  # anywhere else, -1 would mean all of the user's processes
            os.kill(-1, _signal.SIGKILL)
        while True:
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        return os.waitstatus_to_exitcode(ended[1])


def become_interpreter(open_files: int) -> None:
    _prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)
    os.setsid()
    os.chdir(_WORKING_DIRECTORY)
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    # When memory runs out the kernel is to pick a cell's process, not ours or the application.
    with open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"1000")
    # A core limit of 1, unlike 0, also keeps a crash away from the host's crash reporter.
    for kind, limit in ((resource.RLIMIT_NOFILE, open_files), (resource.RLIMIT_CORE, 1)):
        hard = resource.getrlimit(kind)[1]
        granted = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
        resource.setrlimit(kind, (granted, granted))


def run_program(program: tuple[bytes, tuple[object, ...]], pipes: list[int]) -> None:
    """Call the program's `main` with the pipes and its own arguments. Never returns."""
    try:
        code, arguments = program
        module = type(os)("program")
        exec(marshal.loads(code), vars(module))
        module.main(*pipes, *arguments)
    finally:
        os._exit(1)
