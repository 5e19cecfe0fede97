"""What `safefetch exec` costs: `python -m benchmarks.exec [--srt PATH]`. Needs curl and nginx.

PATH is the `srt` program of the npm package @anthropic-ai/sandbox-runtime, to compare with.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trustme

EXEC = [str(Path(sys.executable).with_name("safefetch")), "exec"]
GIGABYTE = 1_000_000_000
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
http {{
    access_log off; sendfile on; root {folder};
    client_body_temp_path {folder}/t; proxy_temp_path {folder}/t; fastcgi_temp_path {folder}/t;
    uwsgi_temp_path {folder}/t; scgi_temp_path {folder}/t;
    server {{
        listen 127.0.0.1:{http}; listen 127.0.0.1:{https} ssl;
        ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
    }}
}}"""


def compare(title, commands, rounds, folder):
    """Interleaved, so that a change in the machine's load falls on each row alike."""
    wall, cpu = ({label: [] for label in commands} for _ in range(2))
    for _ in range(rounds):
        for label, command in commands.items():
            started = time.perf_counter()
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=folder)
            _, status, usage = os.wait4(process.pid, 0)
            wall[label].append(time.perf_counter() - started)
            cpu[label].append(usage.ru_utime + usage.ru_stime)
            process.returncode = os.waitstatus_to_exitcode(status)
            assert process.returncode == 0, command
    first = statistics.median(next(iter(wall.values())))
    print(f"\n| {title} | Median ms | Best ms | CPU ms | Times the first |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for label in commands:
        median, used = statistics.median(wall[label]), statistics.median(cpu[label])
        figures = " | ".join(f"{each * 1000:.0f}" for each in (median, min(wall[label]), used))
        print(f"| {label} | {figures} | {median / first:.2f} |", flush=True)


def starts(folder, srt, rounds):
    commands = {}
    if srt:
        network = {"allowedDomains": ["example.com"], "deniedDomains": []}
        files = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
        (folder / "srt.json").write_text(json.dumps({"network": network, "filesystem": files}))
        commands["sandbox-runtime"] = [srt, "--settings", "srt.json", "true"]
    commands["`safefetch exec`"] = [*EXEC, "--allow-host=example.com", "--write=.", "--", "true"]
    commands["Bare Python"] = [sys.executable, "-c", ""]
    compare("Start to exit of `true`", commands, rounds, folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def downloads(folder, rounds):
    authority, ports = trustme.CA(), {"http": free_port(), "https": free_port()}
    authority.cert_pem.write_to_path(folder / "ca.pem")
    server = authority.issue_cert("localhost").private_key_and_cert_chain_pem
    server.write_to_path(folder / "server.pem")
    for name, size in (("large", GIGABYTE), ("small", 1000)):
        with open(folder / name, "wb") as file:
            file.truncate(size)
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, **ports))
    with subprocess.Popen(["nginx", "-c", folder / "nginx.conf"]) as nginx:
        try:
            while not (folder / "pid").exists() and nginx.poll() is None:
                time.sleep(0.01)
            for scheme, name in (("https", "small"), ("https", "large"), ("http", "large")):
                curl = ["curl", "-fsS4", "--cacert", "ca.pem", "-o", "/dev/null"]
                curl.append(f"{scheme}://localhost:{ports[scheme]}/{name}")
                confined = [*EXEC, f"--allow-private-host=localhost:{ports[scheme]}", "--", *curl]
                commands = {
                    "Direct": [*curl, "--noproxy", "*"],
                    "Confined, with no proxy settings": [*confined, "--noproxy", "*"],
                    "Confined, by the proxy variables": [*confined, "--noproxy", ""],
                }
                size = "1 GB" if name == "large" else "1 kB"
                compare(f"curl, {size} over {scheme.upper()}", commands, rounds, folder)
        finally:
            nginx.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--srt", metavar="PATH", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        starts(Path(name), args.srt, args.rounds * 3)
        downloads(Path(name), args.rounds)


if __name__ == "__main__":
    main()
