"""`SafeUrl`, `check_url(resolve=False)`, `public_message`, and the recipes of docs/forms.md."""

import asyncio
import re
import socket
import subprocess
import sys
from dataclasses import fields
from typing import Annotated

import httpx
import pytest
from pydantic import HttpUrl, TypeAdapter, ValidationError

from safefetch import Blocked, Policy, Reason, check_url, check_url_async
from safefetch.pydantic import SafeUrl
from tests.rules.judging import PUBLIC, judge
from tests.support.recipes import recipe
from tests.support.refusals import refused

FIELD = TypeAdapter(Annotated[str, SafeUrl(Policy(deny_hosts=["denied.test"]))])


def test_without_resolving_nothing_is_looked_up(origins):
    settings = {**origins.settings(), "resolve": False}
    assert check_url("http://a.test/x", **settings).addresses == ()
    assert asyncio.run(check_url_async("http://a.test/x", **settings)).url == "http://a.test/x"
    assert check_url("http://127.1/", **settings).addresses == ("127.0.0.1",)
    assert not origins.lookups


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("a.test", "invalid_url"),
        ("file:///etc/passwd", "scheme_not_allowed"),
        ("http://a.test:25/", "port_not_allowed"),
        ("http://0x7f.2/", "private_address"),
        ("http://app.localhost./", "private_address"),
        ("http://a.test/\ud800", "invalid_url"),
    ],
    ids=range(6),
)
def test_what_needs_no_lookup_is_still_refused(url, reason):
    with refused(reason):
        check_url(url, resolve=False)
    with pytest.raises(ValidationError):
        FIELD.validate_python(url)


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        (" HTTPS://A.test/x y\n", "https://a.test/x%20y"),
        ("https:faß.test:443", "https://xn--fa-hia.test/"),
        (
            "https://me:p@ss@a.test/?next=http://b#top",
            "https://me:p%40ss@a.test/?next=http://b#top",
        ),
        ("https://a.test\\@denied.test/", "https://a.test/@denied.test/"),
    ],
)
def test_the_field_holds_the_canonical_url(typed, kept):
    assert FIELD.validate_python(typed) == kept == FIELD.validate_python(kept)


def test_a_refusal_is_a_plain_validation_error():
    with pytest.raises(ValidationError) as caught:
        FIELD.validate_json('"https://denied.test/"')
    assert caught.value.errors(include_input=False) == [
        {"type": "url_not_allowed", "loc": (), "msg": "This address is not allowed."}
    ]


def test_the_field_may_have_other_types():
    assert TypeAdapter(Annotated[str | None, SafeUrl()]).validate_python(None) is None
    typed = TypeAdapter(Annotated[HttpUrl, SafeUrl()])
    assert typed.validate_python("https://a.test").host == "a.test"
    with pytest.raises(ValidationError, match="not allowed"):
        typed.validate_python("https://localhost")
    assert FIELD.json_schema() == {"type": "string"}
    with pytest.raises(TypeError, match="must be a Policy"):
        SafeUrl(["a.test"])


def test_the_missing_extra_is_named():
    program = "import sys; sys.modules['pydantic'] = None; import safefetch.pydantic"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    assert b"the 'pydantic' extra" in done.stderr


@pytest.mark.parametrize("reason", [*Reason, "", "from_a_newer_proxy"])
def test_a_public_message_names_no_setting_and_nothing_of_the_network(reason):
    message = Blocked("secret", reason, "http://secret/", "secret", "10.0.0.1").public_message
    telling = [field.name for field in fields(Policy)] + ["secret|_|private|internal|network"]
    assert message.endswith(".") and not re.search("|".join(telling), message)


def test_every_refused_host_reads_the_same_in_public():
    refusals = [
        judge("http://a.test", ["10.0.0.1"]),
        judge("http://a.test", ["169.254.169.254"]),
        judge("http://a.test", ["nonsense"]),
        judge("http://a.test", own=[PUBLIC]),
        judge("http://a.test", deny_networks=[PUBLIC]),
        judge("http://a.test", deny_hosts=["a.test"]),
        judge("http://a.test", allow_hosts=[]),
    ]
    assert len({refusal.reason for refusal in refusals}) == len(refusals)
    assert len({refusal.public_message for refusal in refusals}) == 1


@pytest.mark.anyio
async def test_the_fastapi_recipe(monkeypatch):
    pytest.importorskip("fastapi")
    dns = {b"a.test": [PUBLIC], b"wiki.test": ["10.0.0.1"]}
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, *_, **__: [(0, (a, 0)) for a in dns.get(host, [])]
    )
    transport = httpx.ASGITransport(recipe("forms.md", "FastAPI")["app"])
    async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
        good, local, internal, unknown = [
            await client.post("/webhooks", json={"url": f" https://{host}/x\n"})
            for host in ("a.test", "localhost", "wiki.test", "unknown.test")
        ]
        assert (await client.get("/openapi.json")).status_code == 200
    assert (good.status_code, good.json()) == (200, {"url": "https://a.test/x"})
    assert local.status_code == internal.status_code == unknown.status_code == 422
    assert local.json()["detail"][0]["msg"] == "This address is not allowed."
    assert internal.json() == unknown.json()


def test_the_django_recipe():
    django = pytest.importorskip("django")
    from django.conf import settings

    if not settings.configured:
        settings.configure(USE_I18N=False, LOGGING_CONFIG=None)
        django.setup()
    form = recipe("forms.md", "Django")["WebhookForm"]
    assert form({"url": " https://a.test/x\n"}).is_valid()
    assert form({"url": "https://localhost/"}).errors == {"url": ["This address is not allowed."]}
    assert form({"url": "http://a.test/"}).has_error("url", "url_not_allowed")
