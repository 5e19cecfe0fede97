import os
import socket
import ssl
import threading
from contextlib import nullcontext

import httpx
import pytest
import trustme

from safefetch import Client, is_retryable, safe_fetch
from safefetch.net.trust import context_for
from tests.support.origin import BODY, authority, client_context, server_context


def test_the_trust_store_comes_from_the_environment(origins, ca_file, monkeypatch):
    url, settings = origins.start(tls=True).url, origins.settings(verify=True)
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with pytest.raises(httpx.ConnectError, match="certificate"):
        safe_fetch(url, **settings)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    assert safe_fetch(url, **settings).content == BODY
    with Client(**settings, trust_env=False) as client, pytest.raises(httpx.ConnectError):
        client.get(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file) + ".missing")
    with pytest.raises(ValueError, match="no trust store"):
        safe_fetch(url, **settings)


def test_other_ways_to_give_trust(origins, ca_file):
    url = origins.start(tls=True).url
    for verify in (ca_file, False):
        assert safe_fetch(url, **origins.settings(verify=verify)).content == BODY
    assert context_for(ca_file.parent).verify_mode == ssl.CERT_REQUIRED


def test_the_context_is_built_once_and_logs_no_keys(ca_file, monkeypatch):
    monkeypatch.setenv("SSLKEYLOGFILE", os.devnull)
    assert context_for(ca_file) is context_for(ca_file)
    assert context_for(ca_file).keylog_filename is None


def test_client_certificates(origins, ca_file, tmp_path):
    demanding = server_context()
    demanding.verify_mode = ssl.CERT_REQUIRED
    authority().configure_trust(demanding)
    www, mine = origins.start(context=demanding), authority().issue_cert("client.test")
    mine.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "client.pem")
    mine.configure_cert(context := client_context())
    for options in ({"verify": context}, {"verify": ca_file, "cert": str(pem)}):
        with Client(**origins.settings(**options)) as client:
            client.get(www.url)
    assert ["client.test" in str(seen.client_certificate) for seen in www.requests] == [True] * 2
    with pytest.raises(httpx.TransportError):  # the shared context did not gain the certificate
        safe_fetch(www.url, **origins.settings(verify=ca_file))


def test_http2_is_never_spoken_even_if_a_shared_context_offers_it(origins):
    class Insistent(ssl.SSLContext):
        def set_alpn_protocols(self, _protocols):
            super().set_alpn_protocols(["h2"])

    authority().configure_trust(context := Insistent(ssl.PROTOCOL_TLS_CLIENT))
    (offering := server_context()).set_alpn_protocols(["h2"])
    with pytest.raises(httpx.ConnectError, match=r"other than HTTP/1\.1"):
        safe_fetch(origins.start(context=offering).url, **origins.settings(verify=context))


def test_a_close_during_the_handshake_is_worth_another_try(origins):
    def hang_up():
        with listener.accept()[0] as accepted:
            accepted.recv(65536)

    with socket.create_server((origins.PUBLIC, 0)) as listener:
        threading.Thread(target=hang_up).start()
        with pytest.raises(httpx.ConnectError, match="during the handshake") as caught:
            safe_fetch(f"https://127.0.0.1:{listener.getsockname()[1]}", **origins.settings())
    assert is_retryable(caught.value)


def test_damaged_records_are_a_read_error(fetch, origins):
    def garbage(_seen):
        socket.socket.sendall(next(iter(www.open)), b"\x17\x03\x03\x00\x20" + bytes(32))
        return 1

    www = origins.start(tls=True)
    with pytest.raises(fetch.family.ReadError):
        fetch(www.serve(garbage))


@pytest.mark.parametrize(
    ("listed", "host", "is_valid"),
    [
        ("*.site.test", "my_blog.site.test", True),
        ("*.other.test", "my_blog.site.test", False),
        ("*.site.test", "my_blog.a.site.test", False),
        ("*.test", "my_blog.test", False),
        ("blog.site.test", "my_blog.site.test", False),
    ],
)
def test_an_underscore_under_a_wildcard(origins, ca_file, listed, host, is_valid):
    origins.dns[host] = [origins.PUBLIC]
    for issuer in (authority(), trustme.CA()):
        issuer.issue_cert(listed).configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        www = origins.start(context=context)
        expected = is_valid and issuer is authority()
        with nullcontext() if expected else pytest.raises(httpx.ConnectError, match="certificate"):
            safe_fetch(f"https://{host}:{www.port}", **origins.settings(verify=ca_file))
        assert len(www.requests) == expected
