"""LangChain and litellm: each recipe, and the way that fails."""

import asyncio
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import safefetch.httpx2
import safefetch.requests
from safefetch import Blocked
from tests.support.origin import reply

ANSWER = json.dumps({"choices": [{"message": {"role": "assistant", "content": "Hello"}}]})
PROVIDERS = ["openai/gpt-4o", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-pro", "ollama/a"]
# In a process of its own, since litellm keeps its clients. Each call has a path of its own.
CALL_EACH_PROVIDER = f"""
import asyncio, contextlib, sys
import tests.conftest  # which fails any connection that leaves loopback
import litellm, safefetch

if sys.argv[1] == "with sessions":
    litellm.client_session, litellm.aclient_session = safefetch.Client(), safefetch.AsyncClient()
for base in sys.argv[2:]:
    for model in {PROVIDERS}:
        call = dict(model=model, messages=[dict(role="user", content="Hi")], api_key="key")
        path = base + "/" + model.partition("/")[0]
        with contextlib.suppress(Exception):
            litellm.completion(api_base=path + "-sync", max_retries=0, **call)
        with contextlib.suppress(Exception):
            asyncio.run(litellm.acompletion(api_base=path + "-async", max_retries=0, **call))
assert not tests.conftest.escapes, tests.conftest.escapes
"""


def is_from_a_refusal(error):
    return error is not None and (isinstance(error, Blocked) or is_from_a_refusal(error.__cause__))


def test_langchain(recipe, public, internal, policy):
    chat_model = recipe("chat_model", "langchain_openai")
    public.default = [reply(ANSWER.encode(), "Content-Type: application/json")]
    for ask in (lambda model: model.invoke("Hi"), lambda model: asyncio.run(model.ainvoke("Hi"))):
        assert ask(chat_model(public.url, "key", "a", policy)).content == "Hello"
        with pytest.raises(Exception, match=r"Connection error|Refused") as caught:
            ask(chat_model(internal.url, "key", "a", policy))
        assert is_from_a_refusal(caught.value)
    assert internal.connections == 0


def test_langchains_http_client_leaves_ainvoke_unguarded(internal, policy):
    internal.default = [reply(ANSWER.encode(), "Content-Type: application/json")]
    model = pytest.importorskip("langchain_openai").ChatOpenAI(
        base_url=internal.url, api_key="key", http_client=safefetch.httpx2.Client(policy=policy)
    )
    assert asyncio.run(model.ainvoke("Hi")).content == "Hello"


def test_langchains_loader_leaves_its_async_methods_unguarded(internal, policy):
    loaders = pytest.importorskip("langchain_community.document_loaders.web_base")
    loader = loaders.WebBaseLoader(internal.url, session=safefetch.requests.Session(policy=policy))
    with pytest.raises(Blocked):
        loader.scrape()
    assert asyncio.run(loader.fetch_all([internal.url])) == ["hello\n"]


@pytest.fixture
def call_each_provider(monkeypatch, public, internal):
    if find_spec("litellm") is None:
        pytest.skip("litellm is not installed")
    monkeypatch.chdir(Path(__file__).parents[2])
    public.default = internal.default = [reply(b"{}", status=400)]
    return [sys.executable, "-c", CALL_EACH_PROVIDER]


def calls(origin):
    return {seen.target.split("/")[1] for seen in origin.requests}


def both_ways(*providers):
    return {f"{provider}-{way}" for provider in providers for way in ("sync", "async")}


def test_litellm(recipe, call_each_provider, public, internal, policy):
    recipe("run_behind_proxy")([*call_each_provider, "plain", public.url, internal.url], policy)
    assert calls(public) == both_ways("openai", "anthropic", "gemini", "ollama")
    assert internal.connections == 0


def test_litellms_sessions_cover_only_some_providers(call_each_provider, internal):
    subprocess.run([*call_each_provider, "with sessions", internal.url], check=True)
    assert calls(internal) == both_ways("anthropic", "gemini", "ollama")
