"""Long answers: the default deadline follows a request's timeout, and a request has budgets."""

import pytest
from openai import OpenAI

import safefetch
import safefetch.httpx2
import safefetch.requests
from safefetch.client.engine import Engine
from tests.adapters.wrappers import FAMILIES, Rebuilds, wrapped_client
from tests.support.origin import BODY, CHUNKED, chunk, head, redirect, reply
from tests.support.refusals import refused

SDK_SETTINGS = {"timeout": 600, "budget_seconds": 3600, "budget_bytes": 100_000_000}


@pytest.fixture
def www(origins):
    return origins.start()


@pytest.fixture
def deadlines(monkeypatch):
    """The `budget_seconds` of each hop that is sent, since waiting for them would take minutes."""
    seen, send = [], Engine.send

    def noting(engine, hop, *arguments):
        seen.append(hop.budget.caps.budget_seconds)
        return send(engine, hop, *arguments)

    monkeypatch.setattr(Engine, "send", noting)
    return seen


DEADLINES = [({}, 5, 30), ({}, None, 30), ({}, 600, 600)]
DEADLINES += [({"budget_seconds": given}, 600, given) for given in (10, 30, None)]


@pytest.mark.parametrize(("settings", "timeout", "deadline"), DEADLINES)
@pytest.mark.parametrize("kind", ["httpx-sync-stock", "httpx2-async-ours", "requests"])
def test_the_default_deadline_is_the_longer_of_30_seconds_and_the_timeout(
    origins, www, deadlines, kind, settings, timeout, deadline
):
    settings, url = origins.settings(**settings), www.serve(redirect("/"))
    if kind == "requests":
        with safefetch.requests.Session(**settings) as session:
            session.get(url, timeout=(3, timeout))
    else:
        with wrapped_client(kind, [], settings, follow_redirects=True) as client:
            client.get(url, timeout=(3, timeout))
    assert deadlines == [deadline] * 2


def test_an_sdks_timeout_reaches_the_deadline(origins, www, deadlines):
    www.default = [reply(b'{"data": []}', "Content-Type: application/json")]
    with safefetch.httpx2.Client(**origins.settings()) as client:
        OpenAI(base_url=www.url, api_key="k", timeout=900, http_client=client).models.list()
    assert deadlines == [900]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_carries_budgets_for_its_own_chain(origins, www, family):
    url, settings = www.serve(redirect("/")), origins.settings(budget_bytes=1)
    with FAMILIES[family][1].Client(**settings, follow_redirects=True) as client:
        assert client.get(url, extensions={"budget_bytes": None}).content == BODY
        with refused("too_many_bytes"):
            client.get(url)
        with refused("too_many_hops"):
            client.get(url, extensions={"max_hops": 1})
        with refused("deadline"):
            client.get(www.serve(10), timeout=600, extensions={"budget_seconds": 0.05})
        with pytest.raises(ValueError, match="budget_bytes"):
            client.get(url, extensions={"budget_bytes": "1 MB"})


def test_a_wrapper_that_drops_extensions_keeps_a_requests_budgets(origins, www):
    with wrapped_client("httpx-sync-stock", [Rebuilds], origins.settings()) as client:
        assert client.get(www.url).content == BODY
        with refused("too_many_bytes"):
            client.get(www.url, extensions={"budget_bytes": 1})


def test_the_documented_sdk_settings_carry_130_000_tokens(origins, www):
    event = chunk(b"data: %b\n\n" % (b"x" * 280))  # as long as OpenAI's, for one token
    url = www.serve(head(CHUNKED), *[event * 1000] * 130, chunk(b""))
    with (
        safefetch.httpx2.Client(**origins.settings(), **SDK_SETTINGS) as client,
        client.stream("POST", url) as response,
    ):
        assert sum(piece.count(b"d") for piece in response.iter_bytes()) == 130_000


def test_an_error_in_the_body_has_its_request_and_phase(origins, www):
    for family, ours in FAMILIES.values():
        with ours.Client(**origins.settings()) as client, pytest.raises(family.ReadTimeout) as got:
            client.get(www.serve(head(CHUNKED), 10), timeout=(5, 0.3))
        assert (got.value.request.url.host, got.value.phase) == (www.name, "receive")
