import tomllib

import pytest

from safefetch import Policy, PolicyError
from safefetch.proxy import Access, Client, Limits
from safefetch.proxy.config import parse_config


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", " from-env\n")
    monkeypatch.setenv("UPSTREAM", "http://me:hunter2@127.0.0.1:1")
    monkeypatch.delenv("hunter2", raising=False)
    for name, content in {
        "secret": b"\xef\xbb\xbffrom-file\r\n",
        "empty": b"\n",
        "lines": b"a\nb",
        "binary": b"\xff",
    }.items():
        (tmp_path / name).write_bytes(content)
    return lambda text: parse_config(tomllib.loads(text), tmp_path)


def test_a_plain_policy_file(parse):
    assert parse('allow_hosts = ["a.test"]') == (Access(Policy(allow_hosts=["a.test"])), Limits())


def test_clients_inherit_from_the_top_and_cannot_undo_a_deny(parse):
    access, limits = parse("""
        allow_hosts = ["a.test"]
        deny_hosts = ["x.test"]
        report_only = true
        proxy_env = "UPSTREAM"
        limits.idle_seconds = 5
        clients.one.secret_env = "SECRET"
        [clients.two]
        secret_file = "secret"
        allow_hosts = ["b.test"]
        deny_hosts = ["y.test"]
        report_only = false
    """)
    assert access.clients == (
        Client("one", "from-env", Policy(allow_hosts=["a.test"], deny_hosts=["x.test"]), True),
        Client("two", "from-file", Policy(allow_hosts=["b.test"], deny_hosts=["x.test", "y.test"])),
    )
    assert (limits.idle_seconds, access.proxy) == (5, "http://me:hunter2@127.0.0.1:1")
    assert "hunter2" not in repr(access) and "from-" not in repr(access)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("allow_host = []", "did you mean allow_hosts"),
        ('report_only = "false"', "true or false"),
        ("[[clients]]", "must be a table"),
        ("clients.a = 1", r"\[clients.a\]: it must be a table"),
        ("[clients.a]", "either secret_env or secret_file"),
        ('clients.a.secret = "hunter2"', "does not belong"),
        ('clients.a.secret_env = "hunter2"', "not set"),
        ('clients.a.secret_file = "absent"', "No such file"),
        ('clients.a.secret_file = "empty"', "not empty"),
        ('clients.a.secret_file = "lines"', "one line"),
        ('clients.a.secret_file = "binary"', "UTF-8"),
        ('clients."a:b".secret_env = "SECRET"', "a client's name"),
        ('clients.a.deny_hosts = "x"', r"\[clients.a\]: deny_hosts must be a list"),
        ("limits.idle_second = 1", r"\[limits\].*did you mean idle_seconds"),
        ("limits.idle_seconds = 0", "above 0"),
        ('proxy = "socks5://me:hunter2@a"', "http:// or https://"),
        ('proxy = "http://a"\nproxy_env = "UPSTREAM"', "not both"),
        ("proxy_resolves = true", "needs proxy"),
    ],
)
def test_a_fault_is_named_and_no_secret_is(parse, text, message):
    with pytest.raises(PolicyError, match=message) as caught:
        parse(text)
    assert "hunter2" not in str(caught.value)


def test_names_are_distinct():
    with pytest.raises(PolicyError, match="same name"):
        Access(clients=[Client("a", "1"), Client("a", "2")])
