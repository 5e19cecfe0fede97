"""`local_proxy`: a proxy for the length of a `with` block."""

import asyncio
import os
import socket
import subprocess
import sys
import threading

import httpx
import pytest
import trio

from safefetch.proxy import local_proxy
from tests.support.origin import BODY


def test_it_serves_inside_the_block_and_leaves_nothing(origins, site):
    internal, decisions = origins.internal(), []
    settings = {"resolver": origins.resolve, "on_decision": decisions.append}
    with local_proxy(origins.policy(), **settings) as proxy:
        assert httpx.get(site.url, proxy=proxy.url).content == BODY
        assert httpx.get(internal.url, proxy=proxy.url).status_code == 403
    assert internal.connections == 0
    assert [decision.allowed for decision in decisions] == [True, False]
    assert "safefetch-proxy" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port))


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_async_code_may_block_inside_it(origins, site, run):
    async def main():
        async with local_proxy(origins.policy(), resolver=origins.resolve) as proxy:
            return httpx.get(site.url, proxy=proxy.url).content

    assert run(main) == BODY


def test_an_inherited_no_proxy_is_no_way_round(origins):
    internal = origins.internal()
    url = f"http://{origins.INTERNAL}:{internal.port}/"
    command = [sys.executable, "-c", f"import urllib.request as u; u.urlopen({url!r})"]
    with local_proxy() as proxy:
        env = os.environ | {"no_proxy": "*", "NO_PROXY": "*"} | proxy.env
        result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert "403: Forbidden (private_address)" in result.stderr
    assert internal.connections == 0


def test_a_wrong_policy_is_named_at_once():
    with pytest.raises(TypeError, match="must be a Policy"):
        local_proxy("policy.toml")
