"""Runs cells in one namespace, as a notebook does.

Every import is paid for at each start. So this uses `_ast` and `_signal` for `ast` and `signal`,
and imports the rest when a cell first needs it.
"""

import _ast
import _signal  # type: ignore[import-not-found]
import builtins
import errno
import io
import os
import struct
import sys

from . import library_patches, replies
from .streams import Streams

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable, Coroutine
    from types import CodeType, TracebackType
    from typing import Any

_WORKING_DIRECTORY = "/tmp/sandbox.work"
_FOLDERS = (_WORKING_DIRECTORY, "/tmp/sandbox.home", "/tmp/sandbox.shm")
_REQUEST_HEAD = struct.Struct("!II")
_ERRNO_HINTS = {errno.EMFILE: replies.OPEN_FILES_HINT, errno.ENOSPC: replies.DISK_HINT}
_CO_COROUTINE = 0x80
_MAX_ERROR_CHARACTERS = 1000


def serve(
    requests: int, reply_pipe: int, cores: list[int], packages: str, links: dict[str, str]
) -> None:
    """Run each cell that comes through `requests`. Never returns.

    `packages` is the folder that pip installs into, and `links` make its virtual environment.
    """
    replies.pipe = reply_pipe
    _signal.signal(_signal.SIGINT, ignore_signal)
    try:  # noqa: SIM105
        os.sched_setaffinity(0, cores)
    except OSError:  # the application has been moved off those cores since
        pass
    make_links(links)
    library_patches.install()
    vars(builtins).update(display=display, input=read_line)
    interpreter = Interpreter()
    while True:
        replies.cell, length = _REQUEST_HEAD.unpack(receive(requests, _REQUEST_HEAD.size))
        source = receive(requests, length).decode(errors="surrogatepass")
        # A cached listing would miss a module that came in within one tick of the clock.
        for folder in (_WORKING_DIRECTORY, packages):
            sys.path_importer_cache.pop(folder, None)
        exit_code, hint = interpreter.run(f"<cell {replies.cell}>", source)
        if not replies.is_interpreter():
            os._exit(exit_code)  # a child that the cell forked has run off its end
        restore_folders(links)
        replies.send(replies.FINISHED, replies.OUTCOME.pack(exit_code, hint))


def ignore_signal(*_: object) -> None:
    """Unlike SIG_IGN, this is not inherited by a program that a thread starts meanwhile."""


def display(*objects: object, **options: object) -> None:
    """Show each object: as an image if it is one, and otherwise as text."""
    from .display import display

    display(*objects, **options)


def read_line(prompt: object = "", /, *, _input: "Callable[[object], str]" = input) -> str:
    """Takes the place of `input`, to say why there is none."""
    try:
        return _input(prompt)
    except EOFError:
        raise EOFError("nobody can type an answer here: put the value in the code") from None


def receive(pipe: int, length: int) -> bytearray:
    data = bytearray()
    while len(data) < length:
        if not (chunk := os.read(pipe, min(length - len(data), 65536))):
            raise EOFError
        data += chunk
    return data


def make_links(links: dict[str, str]) -> None:
    for path, target in links.items():
        if not os.access(path, os.F_OK, follow_symlinks=False):
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(target, path)
            except OSError:
                continue


def restore_folders(links: dict[str, str]) -> None:
    """A cell may have tidied up by emptying /tmp."""
    for folder in _FOLDERS:
        try:
            os.mkdir(folder)
        except OSError:
            continue
    make_links(links)
    try:
        os.getcwd()
    except FileNotFoundError:  # it was removed, as a temporary directory is
        os.chdir(_WORKING_DIRECTORY)


class Interpreter:
    def __init__(self) -> None:
        module = sys.modules["__main__"] = type(sys)("__main__")
        self._namespace = vars(module)
        self._unpublished: dict[str, str] = {}  # sources that `linecache` has yet to be given
        self._streams = Streams()
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, name: str, source: str) -> tuple[int, int]:
        """Run one cell. Gives its exit code, and a hint at the quota behind a failure."""
        self._unpublished[name] = source
        try:
            try:
                # The supervisor sends one SIGINT at most, and only after STARTED.
                _signal.signal(_signal.SIGINT, _signal.default_int_handler)
                replies.send(replies.STARTED, replies.PROCESS_ID.pack(os.getpid()))
                self._run_and_show(name, source)
            finally:
                _signal.signal(_signal.SIGINT, ignore_signal)
        except BaseException as error:
            _signal.signal(_signal.SIGINT, ignore_signal)
            self._tidy()
            return self._report(error)
        self._tidy()
        return 0, replies.NO_HINT

    def _tidy(self) -> None:
        _signal.alarm(0)  # left set, it would go off outside any cell
        self._streams.restore()

    def _run_and_show(self, name: str, source: str) -> None:
        if "linecache" in sys.modules:
            self._publish_sources()
        if "IPython.display" in source:
            library_patches.provide_ipython_display()
        parts = compile_cell(name, source)
        try:
            if any(part.co_flags & _CO_COROUTINE for part in parts):
                value = self._await(self._evaluate_async(parts))
            else:
                for part in parts:
                    value = eval(part, self._namespace)
            if value is not None:
                from .display import show_value

                show_value(value)
        except KeyboardInterrupt:
            library_patches.close_figures()  # drawing them could outlast the time left to stop in
            raise
        finally:
            library_patches.show_figures()

    async def _evaluate_async(self, parts: "list[CodeType]") -> object:
        for part in parts:
            value = eval(part, self._namespace)
            if part.co_flags & _CO_COROUTINE:
                value = await value
        return value

    def _await(self, coroutine: "Coroutine[Any, Any, object]") -> object:
        """One loop serves every cell, so that tasks and connections last as variables do.

        It runs only for a cell that awaits, which leaves other cells free to call `asyncio.run`.
        """
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(coroutine)
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # interrupted; left pending, it would go on during a later cell
                self._loop.run_until_complete(asyncio.wait([task]))

    def _report(self, error: BaseException) -> tuple[int, int]:
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                return (error.code or 0) & 255, replies.NO_HINT
            print(error.code, file=sys.stderr)
        else:
            self._print_traceback(error)
        replies.send_text(replies.ERROR, summary(error))
        return 1, hint_from(error)

    def _publish_sources(self) -> None:
        """Let tracebacks and `inspect` find the lines of cells."""
        import linecache

        while self._unpublished:
            name, source = self._unpublished.popitem()
            lines = io.StringIO(source.removesuffix("\n") + "\n", newline=None).readlines()
            linecache.cache[name] = (len(source), None, lines, name)

    def _print_traceback(self, error: BaseException) -> None:
        """Start at the cell's own frame, and leave this package's frames out."""
        entries: list[TracebackType] = []
        entry = error.__traceback__
        while entry is not None:
            frame = entry.tb_frame
            is_ours = frame.f_globals.get("__package__") == __package__
            if frame.f_globals is self._namespace or (entries and not is_ours):
                entries.append(entry)
            entry = entry.tb_next
        for earlier in reversed(entries):
            earlier.tb_next, entry = entry, earlier
        error.__traceback__ = entry
        if isinstance(error, KeyboardInterrupt) and "traceback" not in sys.modules:
            # On a busy machine, importing it could use up the second that the cell has to stop in.
            print("Traceback (most recent call last):", file=sys.stderr)
            for each in entries:
                code = each.tb_frame.f_code
                place = f'File "{code.co_filename}", line {each.tb_lineno}, in {code.co_name}'
                print(f"  {place}", file=sys.stderr)
            print(summary(error), file=sys.stderr)
            return
        try:
            import traceback

            self._publish_sources()
            traceback.print_exception(error)
        except Exception:  # no descriptor or memory is left for the import
            sys.__excepthook__(type(error), error, entry)


def compile_cell(name: str, source: str) -> "list[CodeType]":
    """The code of a cell's statements, then that of its last expression if it is to be shown."""
    flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT

    def parse(text: str) -> "Any":
        return compile(text, name, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)

    try:
        tree = parse(source)
    except SyntaxError:
        tree = None
    if tree is None:  # so valid Python is never rewritten
        from .magics import to_python

        tree = parse(source := to_python(source))
    shown = []
    if tree.body and isinstance(tree.body[-1], _ast.Expr) and not is_silenced(tree, source):
        last = _ast.Expression(tree.body.pop().value)
        shown.append(compile(last, name, "eval", flags, dont_inherit=True))
    return [compile(tree, name, "exec", flags, dont_inherit=True), *shown]


def is_silenced(tree: "Any", source: str) -> bool:
    """Whether a semicolon follows the last statement, which in a notebook hides its value."""
    if ";" not in source:
        return False
    last = tree.body[-1]
    line = source.encode().splitlines()[last.end_lineno - 1]
    return bool(line[last.end_col_offset :].lstrip().startswith(b";"))


def summary(error: BaseException) -> str:
    try:
        message = str(error)[:_MAX_ERROR_CHARACTERS]
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def hint_from(error: BaseException | None) -> int:
    for _ in range(20):
        if isinstance(error, MemoryError):
            return replies.MEMORY_HINT
        if isinstance(error, OSError) and error.errno in _ERRNO_HINTS:
            return _ERRNO_HINTS[error.errno]
        if error is not None:
            error = error.__cause__ or error.__context__
    return replies.NO_HINT
