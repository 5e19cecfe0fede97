"""Uses an installed wheel. The argument is its one extra; `nox -s wheel` runs this."""

import importlib
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import safefetch

BRINGS = {"mcp": {"read", "httpx2"}}
MODULES = {"httpx2": "httpx2", "proxy": "proxy", "read": "reader", "sandbox": "sandbox"}


def command(*arguments):
    program = Path(sys.executable).with_name("safefetch")
    return subprocess.run(
        [program, *arguments], capture_output=True, text=True, input="", timeout=60
    )


def main(extra):
    assert "site-packages" in safefetch.__file__
    assert Path(safefetch.__file__).with_name("py.typed").exists()
    installed = {extra} | BRINGS.get(extra, set())
    for name, module in MODULES.items():
        try:
            importlib.import_module(f"safefetch.{module}")
        except ImportError as error:
            assert name not in installed and "extra of httpx-safefetch" in str(error), error

    server = HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    page = (f"http://127.0.0.1:{server.server_port}/", "--allow-network", "127.0.0.1")
    assert "README.md" in command("get", *page).stdout
    assert command("get", page[0]).returncode == 3
    for name in ("get", "check", "read", "mcp", "proxy", "run", "doctor"):
        assert command(name, "--help").returncode == 0
    assert "Traceback" not in command("doctor").stderr
    for name, arguments, success in [
        ("read", ("read", *page), "README.md"),
        ("mcp", ("mcp",), ""),
        ("sandbox", ("run", "scripts/generate_ranges.py"), "Regenerate"),
    ]:
        result = command(*arguments)
        output = result.stdout + result.stderr
        assert "Traceback" not in output
        assert (success if name in installed else f"'{name}' extra") in output, output
    if "proxy" not in installed:
        assert "'proxy' extra" in command("proxy").stderr
    print("ok")


if __name__ == "__main__":
    main(sys.argv[1])
