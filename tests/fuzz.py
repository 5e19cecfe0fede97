"""Coverage-guided fuzzing of the parsers that we wrote.

    python -m tests.fuzz [SECONDS [TARGET]]

A target may raise only its parser's documented error, and checks what it can of the result.
"""

import contextlib
import ssl
import subprocess
import sys
import tempfile
import tomllib
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["safefetch"]):
    from safefetch import Blocked, Policy, PolicyError
    from safefetch.http1.codings import inflaters
    from safefetch.http1.framing import BadMessage
    from safefetch.http1.requests import RequestParser, plain_destination, tunnel_destination
    from safefetch.http1.responses import ResponseParser
    from safefetch.http1.text import TextDecoder, decode_text
    from safefetch.http1.writing import RequestWriter
    from safefetch.proxy.config import parse_config
    from safefetch.rules.client_hello import read_hello
    from safefetch.rules.cookies import ChainJar
    from safefetch.rules.forwarding import passed_to_client
    from safefetch.rules.patterns import parse_pattern
    from safefetch.rules.url import parse_url
    from safefetch.sandbox import messages
    from safefetch.sandbox.inside import replies
    from tests.support.parsers import check_agreement


def host_pattern(data):
    try:
        pattern = parse_pattern(data.decode(errors="surrogateescape"))
    except ValueError as error:
        assert type(error) is ValueError
    else:
        assert parse_pattern(str(pattern)) == pattern


def policy_file(data):
    try:
        table = tomllib.loads(data.decode())
    except (ValueError, RecursionError):
        return
    with contextlib.suppress(PolicyError):
        policy = Policy.from_mapping(table)
        assert Policy.from_mapping(policy.__reduce__()[1][0]) == policy
    if "secret_file" not in repr(table):  # it would be opened
        with contextlib.suppress(PolicyError):
            parse_config(table)


def halves(data):
    """The first byte says where the rest is split."""
    cut = 1 + (data[0] if data else 0)
    return data[1:cut], data[cut:]


def proxy_request(data):
    parser = RequestParser(4096)
    with contextlib.suppress(BadMessage, Blocked):
        for piece in halves(data):
            parser.buffer += piece
            while True:
                if parser.in_body:
                    parser.next_body()
                if parser.in_body or (request := parser.next_request()) is None:
                    break
                if request.method == b"CONNECT":
                    tunnel_destination(request.target)
                    return
                _, path = plain_destination(request.target)
                forwarded = b"%b %b HTTP/1.1%b" % (request.method, path, request.fields.lines)
                assert forwarded.count(b"\r") == forwarded.count(b"\n") == forwarded.count(b"\r\n")
                assert b"\r\n\r\n" not in forwarded + b"\r\n" and b"\0" not in forwarded


def proxy_response(data):
    parser = ResponseParser()
    with contextlib.suppress(BadMessage):
        for piece in halves(data):
            parser.buffer += piece
            while not parser.in_body and (response := parser.next_response(b"GET")):
                lines = passed_to_client(response.lines, response.lower_lines)
                assert b"\r\nproxy-status" not in lines.lower()
                assert lines.count(b"\n") == lines.count(b"\r\n")
            if parser.in_body:
                parser.next_body()


def server_name(data):
    hello = read_hello(data)
    if hello is not None and hello.server_name is not None:
        assert read_hello(data + b"more") == hello
        assert hello.server_name.isprintable() and " " not in hello.server_name


def sandbox_message(data):
    messages.hint_in(data)
    with contextlib.suppress(messages.BadReply):
        for kind, content in messages.parse_replies(data, 1):
            if kind == replies.FINISHED:
                assert isinstance(messages.parse_outcome(content).exit_code, int)


def response_beside_h11(data):
    first, rest = halves(data)
    check_agreement(first + rest, [len(first)], b"GET")


def request_head(data):
    """Whatever is written reads back as the same headers, and as one request."""
    method, target, *fields = [*data.split(b"|"), b""]
    headers = [(b"Host", b"a"), *zip(fields[::2], fields[1::2], strict=False)]
    with contextlib.suppress(BadMessage):
        lines = RequestWriter(method, target, headers).head.splitlines()
        assert lines[0].split(b" ") == [method, target, b"HTTP/1.1"]
        assert [tuple(line.split(b": ", 1)) for line in lines[1:-1]] == headers


def body_text(data):
    for content_type in ("text/html", "text/xml", "text/plain; charset=gbk"):
        decoder, (first, rest) = TextDecoder(content_type), halves(data)
        in_pieces = decoder.decode(first) + decoder.decode(rest, final=True)
        assert in_pieces == decode_text(content_type, first + rest)[1]


def gzip_body(data):
    """What the standard library reads, we read alike, wherever it is split."""
    gunzip = inflaters()[b"gzip"]()
    try:
        body = b"".join(step for half in halves(data) for step in gunzip.feed(half))
    except zlib.error:
        body = None
    with contextlib.suppress(zlib.error):
        whole = zlib.decompressobj(31)
        expected = whole.decompress(data[1:])
        if whole.eof and not whole.unused_data:
            assert (body, gunzip.is_whole(is_framed=False)) == (expected, True)


def url(data):
    """The quick path, which capitals turn off, must read a URL as ada does."""
    outcomes = set()
    for scheme in ("http", "HTTP"):
        try:
            outcomes.add(parse_url(f"{scheme}://{data.decode(errors='replace')}"))
        except Blocked as refusal:
            outcomes.add(str(refusal))
    assert len(outcomes) == 1


def set_cookie(data):
    jar, url = ChainJar(), parse_url("https://www.a.test/x/y")
    jar.store(url, [data])
    assert not any(byte in b";\r\n\0" for pair in jar.pairs_for(url) for byte in pair)
    assert jar.pairs_for(parse_url("https://b.test/x/y")) == []


def client_hello():
    outgoing = ssl.MemoryBIO()
    session = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(
        ssl.MemoryBIO(), outgoing, False, "a.b"
    )
    with contextlib.suppress(ssl.SSLWantReadError):
        session.do_handshake()
    return outgoing.read()


CHUNKS = b"Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\nT: 1\r\n\r\n"
RESPONSES = [
    b"\x09HTTP/1.1 103 x\n\nHTTP/1.1 200 OK\r\nProxy-Status: a\r\n b\r\n" + CHUNKS,
    b"\x09HTTP/1.0 200 OK\r\nContent-Length: 2\r\nConnection: keep-alive\r\n\r\nhi",
]
SEEDS = {
    host_pattern: ["*.bücher.test:80".encode(), b"[::ffff:1.2.3.4]:1", b"0x7f.1", b"xn--53h"],
    policy_file: [
        b'allow_hosts=["a:1"]\ndeny_networks=["10.0.0.0/8","::1"]\nallow_ports=[1]',
        b'proxy="http://u:p@a"\n[limits]\nidle_seconds=1.5\n[clients.a]\nsecret_env="PATH"',
    ],
    proxy_request: [
        b"\x09POST http://u@a.test:81/x?y HTTP/1.1\r\nHost: a\r\nConnection: x\r\n" + CHUNKS,
        b"\x09PUT http://[::1] HTTP/1.0\r\nContent-Length: 1\r\n\r\nx",
        b"\x09CONNECT ::1:443 HTTP/1.1\r\n\r\n",
    ],
    proxy_response: RESPONSES,
    server_name: [client_hello()],
    sandbox_message: [
        replies.HEAD.pack(replies.FINISHED, 1, 2) + bytes(2),
        b"x\nOSError: [Errno 24]\n",
    ],
    response_beside_h11: RESPONSES,
    request_head: [b"POST|/a?b|Content-Length|1|X-A|b c"],
    body_text: [b"\5<?xml encoding='euc-jp'?>\xa4\xa2", b"\3<meta charset=big5>\xa4\x40"],
    gzip_body: [b"\x0c" + zlib.compress(b"some text " * 9, wbits=31)],
    url: [b"a.test:81/b/./%2e%2E/c?d=/../e", b"0x7f.1/"],
    set_cookie: [b"a=1; Domain=.a.test; Path=/x; Secure; Expires=Thu, 01-Jan-2970 00:00:01 +0100"],
}


def main(seconds="60", name=None):
    if name is None:
        for target in SEEDS:
            command = [sys.executable, "-m", "tests.fuzz", seconds, target.__name__]
            result = subprocess.run(command, capture_output=True, text=True, errors="replace")
            print(target.__name__, *result.stderr.splitlines()[-1:], flush=True)
            if result.returncode:
                sys.exit(result.stdout + result.stderr[-3000:])
        return
    target = globals()[name]
    corpus = Path(tempfile.gettempdir(), "safefetch-fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]):
        (corpus / f"seed{number}").write_bytes(seed)
    flags = [f"-max_total_time={seconds}", "-timeout=2", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], str(corpus), *flags], atheris.instrument_func(target))
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
