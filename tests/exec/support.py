"""Running `safefetch exec` as a user does, but with the test's own names in place of DNS."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import safefetch

CHECKOUT = Path(safefetch.__file__).parent.parent
# Its first argument is a JSON object: the answers, and a Landlock version to pretend to have.
LAUNCHER = """
import json, socket, sys
settings = json.loads(sys.argv.pop(1))
def look_up(host, *args, **kwargs):
    name = host.decode() if isinstance(host, bytes) else host
    with open(settings["lookups"], "a") as log:
        print(name, file=log)
    if name not in settings["dns"]:
        raise socket.gaierror(socket.EAI_NONAME, "no such name")
    return [(2, 1, 0, "", (address, 0)) for address in settings["dns"][name]]
socket.getaddrinfo = look_up
if settings["landlock"] is not None:
    from safefetch.sandbox.exec import restrictions
    restrictions.landlock_version = lambda: settings["landlock"]
from safefetch.cli import main
sys.exit(main())
"""


class Exec:
    """Runs commands in `project`, a folder in a made-up `home` that also holds a secret."""

    def __init__(self, folder, origins, prefix=()):
        self.folder, self.origins, self.prefix = folder, origins, prefix
        self.home, self.project = folder / "home", folder / "home/project"
        self.project.mkdir(parents=True)
        (self.home / "secret").write_text("the secret")
        self._lookups = folder / "lookups"
        self._lookups.touch()
        self.landlock = None

    @property
    def lookups(self):
        return self._lookups.read_text().split()

    def command(self, *arguments):
        settings = {"dns": self.origins.dns, "lookups": str(self._lookups)}
        settings = json.dumps({**settings, "landlock": self.landlock})
        python = [sys.executable, "-P", "-c", LAUNCHER, settings]
        return [*self.prefix, "env", f"HOME={self.home}", *python, "exec", *map(str, arguments)]

    def options(self, env=(), **options):
        variables = {**os.environ, "PYTHONPATH": str(CHECKOUT), **dict(env)}
        return {"cwd": self.project, "env": variables, **options}

    def __call__(self, *arguments, **options):
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        options = self.options(**defaults | options)
        return subprocess.run(self.command(*arguments), timeout=100, **options)

    def start(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(self.command(*arguments), **self.options(**pipes | options))


WITH_SAFEFETCH = ["--read", CHECKOUT / "safefetch", "--env", "PYTHONPATH"]


def python(code, *arguments):
    return ["--", sys.executable, "-c", textwrap.dedent(code), *arguments]


def shell(script):
    return ["--", "sh", "-c", script]


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def said(done):
    """Our own lines among the command's. One may land inside a line, as curl writes bytewise."""
    return re.findall(r"safefetch: ([^\r\n]*)", done.stderr)
