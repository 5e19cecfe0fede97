"""What cells hold that is not Python: `!command`, `%pip`, a few other magics, a Markdown fence.

Each such line becomes one line of Python that calls this module, so line numbers stay true.
"""

import importlib
import os
import re
import shlex
import site
import subprocess
import sys
import textwrap

# As much of Python's grammar as it takes to tell where a statement starts.
_TOKEN = re.compile(
    r"""
    (?P<open>[(\[{]) | (?P<close>[)\]}]) | (?P<newline>\n) | \#[^\n]* | \\\n
    | \'{3} (?:[^\\']+|\\.|'(?!''))* (?:\'{3})? | \"{3} (?:[^\\"]+|\\.|"(?!""))* (?:\"{3})?
    | '(?:[^\\\n']+|\\.)*'? | "(?:[^\\\n"]+|\\.)*"?
    """,
    re.VERBOSE | re.DOTALL,
)
_MAGIC_LINE = re.compile(
    r"(?P<indent>[ \t]*)(?:(?P<target>[\w.]+)[ \t]*=[ \t]*)?"
    r"(?:(?P<mark>!|%)|(?=pip3? install ))(?P<text>(?:\\\n|[^\n])*)"
)
# Models often send a cell inside the fence that they would show it in.
_FENCE = re.compile(r"\s*(?P<fence>`{3,})[ \t]*(?:(?P<language>\w+)[ \t]*)?\n")
_PYTHON, _SHELL = ("python", "python3", "py", "ipython"), ("bash", "sh", "shell")
_CELL_MAGIC = re.compile(r"\s*%%(?P<name>\w+)(?P<argument>[^\n]*)\n?(?P<body>.*)", re.DOTALL)
_VARIABLE = re.compile(r"'[^'{]*'|\$\{[^{}]*\}|\$(?P<name>\w+)|\{(?P<code>(?P<first>\w+)[^{}]*)\}")
_THIS_MODULE = f"__import__({__name__!r}).magics"
# These set up a notebook's display or reloading, and change nothing that a cell computes.
_WITHOUT_EFFECT = re.compile(r"matplotlib\b|config InlineBackend|(load_ext )?autoreload\b")
_AVAILABLE = "Use Python, !command, %pip, %cd, %%bash or %%writefile."


class UsageError(Exception):
    """A magic that this interpreter does not have. It is raised before any of the cell runs."""

    __module__ = "builtins"  # a traceback then gives its name alone


class CommandFailed(Exception):
    """`%pip` or `%%bash` ended with an error."""

    __module__ = "builtins"


def to_python(source: str) -> str:
    source = source.replace("\r\n", "\n")
    if (start := _FENCE.match(source)) and source.rstrip().endswith(start["fence"]):
        body = source.rstrip()[start.end() :].removesuffix(start["fence"])
        if (language := (start["language"] or "python").lower()) in _SHELL:
            return _cell_magic_call("bash", "", body)
        if language in _PYTHON:
            source = "\n" * start[0].count("\n") + body
    if cell_magic := _CELL_MAGIC.match(source):
        return _cell_magic_call(*cell_magic.groups())
    if source.lstrip("\n").startswith((" ", "\t")):
        source = textwrap.dedent(source)
    pieces, position = [], 0
    while position < len(source):
        if line := _MAGIC_LINE.match(source, position):
            pieces.append(_line_call(line) + "\n" * line[0].count("\n"))
            position = line.end()
        end = _end_of_statement(source, position)
        pieces.append(source[position:end])
        position = end
    return "".join(pieces)


def _end_of_statement(source: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if token.lastgroup == "newline" and depth <= 0:
            return token.end()
    return len(source)


def _line_call(line: re.Match[str]) -> str:
    text = line["text"].replace("\\\n", " ").strip()
    name, _, argument = text.partition(" ")
    if line["mark"] == "!":
        call = f"{'shell_lines' if line['target'] else 'shell'}({text!r})"
    elif name in ("pip", "pip3"):
        call = f"pip({argument!r})"
    elif name == "cd":
        call = f"change_directory({argument!r})"
    elif _WITHOUT_EFFECT.match(text):
        return line["indent"] + "pass"
    else:
        raise UsageError(f"%{name} is not available here. {_AVAILABLE}")
    target = f"{line['target']} = " if line["target"] else ""
    return f"{line['indent']}{target}{_THIS_MODULE}.{call}"


def _cell_magic_call(name: str, argument: str, body: str) -> str:
    if name in ("bash", "sh"):
        return f"{_THIS_MODULE}.script({name!r}, {body!r})"
    if name == "writefile":
        return f"{_THIS_MODULE}.write_file({argument!r}, {body!r})"
    raise UsageError(f"%%{name} is not available here. {_AVAILABLE}")


def _expand(command: str) -> str:
    """Fill in `{expression}` and `$name` where they name a variable of the calling cell."""
    frame = sys._getframe(2)
    variables = {**frame.f_globals, **frame.f_locals}

    def fill(match: re.Match[str]) -> str:
        if (match["name"] or match["first"]) not in variables:
            return match[0]
        try:
            return str(eval(match["name"] or match["code"], variables))
        except SyntaxError:  # braces of the shell's own, as in {a..z}
            return match[0]

    return _VARIABLE.sub(fill, command)


def _run(command: str, shell: str = "bash", output: int | None = None) -> tuple[int, bytes]:
    program = f"/bin/{shell}" if os.path.exists(f"/bin/{shell}") else "/bin/sh"
    done = subprocess.run([program, "-c", command], stdout=output)
    _notice_new_packages()
    return done.returncode, done.stdout


def _notice_new_packages() -> None:
    importlib.invalidate_caches()
    folder = os.environ.get("PYTHONPATH", "").partition(os.pathsep)[0]
    if os.path.isdir(folder) and sum(name.endswith(".pth") for name in os.listdir(folder)) > 1:
        site.addsitedir(folder)


def shell(command: str) -> None:
    """`!command`. As in a notebook, the cell goes on if the command fails."""
    if exit_code := _run(_expand(command))[0]:
        print(f"[the command ended with exit code {exit_code}]", file=sys.stderr)


def shell_lines(command: str) -> list[str]:
    """`lines = !command`."""
    return _run(_expand(command), output=subprocess.PIPE)[1].decode(errors="replace").splitlines()


def pip(arguments: str) -> None:
    # No shell, to which `pandas>=2` would be a redirection.
    words = shlex.split(_expand(arguments), comments=True)
    exit_code = subprocess.run(["pip", *words]).returncode
    _notice_new_packages()
    if exit_code:
        # pip's own words for this are "temporary failure", which would have a model try again.
        why = "" if "https_proxy" in os.environ else ". This sandbox has no network"
        raise CommandFailed(f"pip ended with exit code {exit_code}{why}")


def script(shell: str, body: str) -> None:
    if exit_code := _run(body, shell)[0]:
        raise CommandFailed(f"the script ended with exit code {exit_code}")


def change_directory(argument: str) -> None:
    os.chdir(os.path.expanduser(" ".join(shlex.split(_expand(argument))) or "~"))


def write_file(argument: str, body: str) -> None:
    words = shlex.split(argument)
    names = [word for word in words if word not in ("-a", "--append")]
    if len(names) != 1:
        raise UsageError("%%writefile takes the name of one file.")
    with open(names[0], "w" if names == words else "a", encoding="utf-8") as file:
        file.write(body)
