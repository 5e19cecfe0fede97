"""Playwright on the system's Chromium: the recipe, and the ways that fail."""

import select
import shutil
import socket

import pytest

from safefetch import check_url
from safefetch.proxy import local_proxy
from tests.support.origin import redirect, reply
from tests.support.refusals import refused

playwright = pytest.importorskip("playwright.sync_api")

# Playwright turns Chromium's background traffic off. Besides that, no name resolves.
NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 127.0.0.2"


@pytest.fixture(autouse=True)
def system_chromium(monkeypatch):
    if (program := shutil.which("chromium")) is None:
        pytest.skip("chromium is not installed")
    launch = playwright.BrowserType.launch

    def launch_ours(self, args=(), **options):
        return launch(self, executable_path=program, args=[*args, NO_NAMES], **options)

    monkeypatch.setattr(playwright.BrowserType, "launch", launch_ours)


def page(public, html):
    """It does not finish loading for two seconds, so that its scripts have time to connect."""
    html += f"<img src={public.serve(2, reply())}>"
    return public.serve(reply(html.encode(), "Content-Type: text/html"))


@pytest.fixture
def internal_udp(origins):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.bind((origins.INTERNAL, 0))
        yield sock


def webrtc_call(sock):
    host, port = sock.getsockname()
    return f"""<script>
        const call = new RTCPeerConnection({{iceServers: [{{urls: "stun:{host}:{port}"}}]}});
        call.createDataChannel("a");
        call.setLocalDescription();
    </script>"""


def test_the_recipe(recipe, public, internal, internal_udp, policy):
    screenshot, detour = recipe("screenshot"), public.serve(redirect(internal.url))
    html = f"""<img src={internal.url}><img src={detour}><iframe src={internal.url}></iframe>
        <script>
            fetch("{internal.url}");
            new WebSocket("{internal.url.replace("http", "ws")}");
            fetch("{public.url}/ran");
        </script>"""
    assert screenshot(page(public, html + webrtc_call(internal_udp)), policy).startswith(b"\x89PNG")
    assert "/ran" in [seen.target for seen in public.requests]
    assert internal.connections == 0
    assert not select.select([internal_udp], [], [], 0)[0]
    with refused("scheme_not_allowed"):
        screenshot("file:///nothing", policy)


def test_a_route_handler_is_not_asked_about_redirects(public, internal, policy):
    def check(route):
        check_url(route.request.url, policy=policy)
        route.continue_()

    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch().new_page()
        tab.route("**/*", check)
        tab.goto(public.serve(redirect(internal.url)))
    assert internal.requests


def test_webrtc_goes_round_a_proxy(public, internal_udp, policy):
    with local_proxy(policy) as proxy, playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(proxy={"server": proxy.url}).new_page()
        tab.goto(page(public, webrtc_call(internal_udp)))
        assert select.select([internal_udp], [], [], 10)[0]
