"""A real squid on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.refusals import wait_until

BASE = """
http_port 127.0.0.1:{port}
pid_filename none
cache deny all
cache_log /dev/null
access_log none
netdb_filename none
pinger_enable off
visible_hostname squid.test
dns_nameservers 127.0.0.1
hosts_file {folder}/hosts
"""
STOCK_PORT_RULES = """
acl SSL_ports port 443
http_access deny CONNECT !SSL_ports
http_access allow all
"""
WITH_PASSWORD = """
auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/users
auth_param basic children 1
acl known proxy_auth REQUIRED
http_access allow known
http_access deny all
"""
PASSWORD = "p@ss"


@contextlib.contextmanager
def squid(rules):
    """Yields the proxy's URL. To it, www.site.test is 127.0.0.1."""
    program = shutil.which("squid", path=os.environ["PATH"] + ":/usr/sbin")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("squid is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)  # squid gives up root
        hashed = subprocess.check_output(["openssl", "passwd", "-apr1", PASSWORD], text=True)
        (folder / "users").write_text(f"me:{hashed}")
        (folder / "hosts").write_text("127.0.0.1 www.site.test\n")
        (folder / "squid.conf").write_text((BASE + rules).format(port=port, folder=folder))
        process = subprocess.Popen([program, "-N", "-n", f"t{port}", "-f", folder / "squid.conf"])
        try:
            wait_until(lambda: is_listening(port), 30)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
