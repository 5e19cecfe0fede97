"""The program that runs inside the sandbox. `messages` is the other half of its protocol.

Process 1 forks the interpreter that runs cells, and forks a new one when asked after that one
has gone. It never runs a cell itself.

The supervisor sends this module's code in, so safefetch need not be importable inside. Every
import is paid for at each start: `socket` and `signal` would add a third, for their enums.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import io
import os
import resource
import struct
import sys

_PR_SET_DUMPABLE = 4
_WORKING_DIRECTORY = "/tmp/sandbox.work"
_MEMORY_HINT = 1
_ERRNO_HINTS = {errno.EMFILE: 2, errno.ENOSPC: 3}
_prctl = ctypes.CDLL(None).prctl


def main(descriptors: list[int], open_files: int, proxy_port: int) -> None:
    handover, *pipes = descriptors
    revive, exits, requests, replies = renumber(pipes)
    # From here on a cell cannot reach this process's memory or descriptors through /proc.
    _prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    reset_signals()
    os.umask(0o022)
    make_folders()
    hand_over(handover, proxy_port)
    while os.read(revive, 1):
        if (interpreter := os.fork()) == 0:
            os.close(revive)
            os.close(exits)
            become_interpreter(open_files)
            serve(*renumber([requests, replies]))
        exit_code = reap(interpreter)
        make_folders()
        send_reply(exits, 0, exit_code, 0)


def make_folders() -> None:
    """Also after each cell, which may have tidied up by emptying /tmp."""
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


def hand_over(handover: int, proxy_port: int) -> None:
    """Send out the scratch file system and the proxy's listener, and keep neither."""
    descriptors = [os.open("/tmp", os.O_RDONLY | os.O_DIRECTORY)]
    if proxy_port:
        listener = _socket.socket()
        listener.bind(("127.0.0.1", proxy_port))
        listener.listen(256)
        descriptors.append(listener.detach())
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


def serve(requests: int, replies: int) -> None:
    """Run cells in one namespace. Never returns."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    sources: dict[str, str] = {}
    own_pid = os.getpid()
    streams = Streams()
    try:
        while True:
            cell, length = struct.unpack("!II", receive(requests, 8))
            name = f"<cell {cell}>"
            sources[name] = receive(requests, length).decode(errors="surrogatepass")
            # Its cached listing would miss a module that came in within one tick of the clock.
            sys.path_importer_cache.pop(_WORKING_DIRECTORY, None)
            exit_code, hint = run_cell(name, sources, vars(module), streams)
            if os.getpid() != own_pid:
                os._exit(exit_code)  # a child that the cell forked has run off its end
            make_folders()
            try:
                os.getcwd()
            except FileNotFoundError:  # it was removed, as a temporary directory is
                os.chdir(_WORKING_DIRECTORY)
            send_reply(replies, cell, exit_code, hint)
    finally:
        os._exit(1)


def receive(pipe: int, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (chunk := os.read(pipe, min(length - len(data), 65536))):
            raise EOFError
        data += chunk
    return data


def send_reply(pipe: int, cell: int, exit_code: int, hint: int) -> None:
    os.write(pipe, struct.pack("!IhB", cell, exit_code, hint))


class Streams:
    """The standard streams, which scripts close, wrap and redirect as if nothing came after."""

    def __init__(self) -> None:
        self._pipes = {number: os.dup(number) for number in (1, 2)}
        self._objects = {name: getattr(sys, name) for name in ("stdin", "stdout", "stderr")}
        self._wrappers: list[object] = []

    def restore(self) -> None:
        for name, own in self._objects.items():
            try:
                stream = getattr(sys, name)
                stream.flush()
                if stream is not own and stream.fileno() < 3:
                    self._wrappers.append(stream)  # dropped, it would close what it wraps
            except Exception:  # closed, or not a file
                continue
        for number, pipe in self._pipes.items():
            os.dup2(pipe, number)
        try:
            os.fstat(0)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        for number, (name, own) in enumerate(self._objects.items()):
            if own.buffer is None or own.closed:
                raw = io.FileIO(number, "w" if number else "r", closefd=False)
                self._objects[name] = io.TextIOWrapper(
                    raw if number else io.BufferedReader(raw),
                    own.encoding,
                    own.errors,
                    write_through=True,
                )
                setattr(sys, f"__{name}__", self._objects[name])
            setattr(sys, name, self._objects[name])


def run_cell(
    name: str, sources: dict[str, str], namespace: dict[str, object], streams: Streams
) -> tuple[int, int]:
    source = sources[name]
    try:
        try:
            if "linecache" in sys.modules:
                publish(sources)
            exec(compile(source, name, "exec", dont_inherit=True), namespace)
        finally:
            _signal.alarm(0)  # left set, it would go off outside any cell
            streams.restore()
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 255, 0
        print(request.code, file=sys.stderr)
        return 1, 0
    except BaseException as error:
        show(error, sources)
        return 1, hint_from(error)
    return 0, 0


def publish(sources: dict[str, str]) -> None:
    """Let tracebacks and `inspect` find the lines of cells."""
    import linecache

    while sources:
        name, source = sources.popitem()
        lines = io.StringIO(source.removesuffix("\n") + "\n", newline=None).readlines()
        linecache.cache[name] = (len(source), None, lines, name)


def show(error: BaseException, sources: dict[str, str]) -> None:
    """Print a traceback that starts at the cell's own frame."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    error = error.with_traceback(frames)
    try:
        import traceback

        publish(sources)
        traceback.print_exception(error)
    except Exception:  # no descriptor or memory is left for the import
        sys.__excepthook__(type(error), error, frames)


def hint_from(error: BaseException | None) -> int:
    for _ in range(20):
        if isinstance(error, MemoryError):
            return _MEMORY_HINT
        if isinstance(error, OSError) and error.errno in _ERRNO_HINTS:
            return _ERRNO_HINTS[error.errno]
        if error is not None:
            error = error.__cause__ or error.__context__
    return 0
