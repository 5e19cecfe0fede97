"""A fetch, a refused redirect, a refused gzip bomb and a deadline. Needs no internet."""

import contextlib
import gzip
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from safefetch import Blocked, Policy, safe_fetch

BOMB = gzip.compress(bytes(50_000_000))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits += 1
        self.send_response(302 if self.path == "/redirect" else 200)
        if self.path == "/redirect":
            self.send_header("Location", f"http://127.0.0.1:{admin.server_port}/secrets")
        if self.path == "/bomb":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for _ in range(50 if self.path == "/drip" else 0):
                self.wfile.write(b".")
                time.sleep(0.1)
            self.wfile.write(BOMB if self.path == "/bomb" else b"Hello!")

    def log_message(self, *_):
        pass


def start_server():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Site)
    server.visits = 0
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


site, admin = start_server(), start_server()

# Both are on this machine, which the default policy refuses. Open the one that plays the internet.
policy = Policy(allow_private_hosts=[f"127.0.0.1:{site.server_port}"])

for title, path in [
    ("An ordinary page", "/"),
    ("A redirect to an internal server", "/redirect"),
    (f"{len(BOMB) // 1000} kB of gzip that holds 50 MB", "/bomb"),
    ("A body that arrives a byte at a time", "/drip"),
]:
    print(title)
    try:
        url = f"http://127.0.0.1:{site.server_port}{path}"
        response = safe_fetch(url, policy=policy, budget_seconds=1)
        print(f"  {response.status_code} from {response.address}: {response.text}\n")
    except Blocked as refusal:
        print(f"  {refusal.reason}: {refusal}\n")

print(f"The internal server had {admin.visits} visits.")
