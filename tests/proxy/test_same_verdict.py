"""The proxy and the library agree on every destination. Nothing here can open a connection."""

import errno

import httpx
from hypothesis import given, settings
from hypothesis import strategies as st

from safefetch import Blocked, Policy, safe_fetch
from safefetch.net import dial

ADDRESSES = [
    "93.184.216.34", "8.8.8.8", "2606:4700::1111", "10.0.0.5", "127.0.0.2", "169.254.169.254",
    "100.64.0.1", "0.0.0.0", "::1", "fd00::1", "::ffff:10.0.0.5", "64:ff9b::808:808",
]  # fmt: skip
NAMES = ["a.test", "www.a.test", "b.test", "localhost", "xn--bcher-kva.test"]
SPELLINGS = ["A.Test.", "bücher.test", "%61.test", "0x7f.2", "167772165", "010.8.8.8", "a..test"]
PORTS = [80, 443, 8080, 25]

literals = [f"[{text}]" if ":" in text else text for text in ADDRESSES]
patterns = st.builds(
    str.__add__,
    st.sampled_from([*NAMES, "*.a.test", "*.test", "*", *literals]),
    st.sampled_from(["", "", ":8080", ":25"]),
)
networks = st.sampled_from(["10.0.0.0/8", "127.0.0.0/8", "8.0.0.0/8", "169.254.0.0/16", "fc00::/7"])
policies = st.builds(
    Policy,
    allow_hosts=st.none() | st.none() | st.lists(patterns, max_size=8),
    deny_hosts=st.lists(patterns, max_size=1),
    deny_networks=st.lists(networks, max_size=1),
    allow_private_hosts=st.lists(patterns, max_size=2),
    allow_networks=st.lists(networks, max_size=2),
    allow_ports=st.sampled_from([None, None, None, [80, 443]]),
    allow_schemes=st.sampled_from([["http", "https"]] * 4 + [["https"], ["http"]]),
)


def test_proxy_and_library_give_the_same_verdict(start, monkeypatch):
    dialled, answer, seen = [], [], set()

    async def connect(addresses, port, *_):
        dialled.append((addresses, port))
        raise OSError(errno.ECONNREFUSED, "stubbed")

    def resolver(host):
        return answer

    monkeypatch.setattr(dial, "connect", connect)
    proxy = start(resolver=resolver)

    @settings(max_examples=600)
    @given(
        policies,
        st.sampled_from(NAMES * 3 + SPELLINGS + literals),
        st.sampled_from(PORTS),
        st.lists(st.sampled_from(ADDRESSES[:3] * 4 + ADDRESSES), min_size=1, max_size=3),
        st.booleans(),
    )
    def check(policy, host, port, addresses, is_tunnel):
        answer[:], dialled[:] = addresses, []
        url = f"{'https' if is_tunnel and port != 80 else 'http'}://{host}:{port}/"
        try:
            safe_fetch(url, policy=policy, resolver=resolver)
        except Blocked as refusal:
            expected = (403, refusal.reason)
        except httpx.ConnectError:
            expected = (502, "connection_refused")
        by_library, dialled[:] = dialled[:], []
        proxy.reload(policy)
        reply = proxy.ask(f"{host}:{port}", method="CONNECT") if is_tunnel else proxy.ask(url)
        assert (reply.fault, dialled) == (expected, by_library)
        seen.add(expected[1])

    check()
    assert len(seen) >= 8, seen
