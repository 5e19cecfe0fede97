"""The real openai and anthropic SDKs, on our client, against a local server."""

import json

import anthropic
import openai
import pytest

from safefetch import Blocked, is_retryable
from safefetch.httpx2 import Client
from tests.support.origin import CHUNKED, chunk, head, redirect, reply

KEY = "sk-secret"
ASK = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "?"}]}


class OpenAI:
    module, path = openai, "/chat/completions"
    answer = '{"choices": [{"message": {"content": "hi"}}]}'

    def __init__(self, **options):
        self.sdk = openai.OpenAI(api_key=KEY, max_retries=0, **options)

    def ask(self):
        return self.sdk.chat.completions.create(**ASK).choices[0].message.content

    def stream(self):
        events = self.sdk.chat.completions.create(**ASK, stream=True)
        return [event.choices[0].delta.content for event in events]

    @staticmethod
    def event(text):
        return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"


class Anthropic:
    module, path = anthropic, "/v1/messages"
    answer = '{"content": [{"type": "text", "text": "hi"}]}'

    def __init__(self, **options):
        self.sdk = anthropic.Anthropic(api_key=KEY, max_retries=0, **options)

    def ask(self):
        return self.sdk.messages.create(**ASK).content[0].text

    def stream(self):
        return [event.delta.text for event in self.sdk.messages.create(**ASK, stream=True)]

    @staticmethod
    def event(text):
        data = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": text}}
        return f"event: content_block_delta\ndata: {json.dumps(data)}\n\n"


@pytest.fixture(params=[OpenAI, Anthropic])
def kind(request):
    return request.param


@pytest.fixture
def connect(origins, kind):
    with Client(**origins.settings(), follow_redirects=True) as client:
        yield lambda origin: kind(base_url=origin.url, http_client=client)


def answer(kind):
    return reply(kind.answer.encode(), "Content-Type: application/json")


def test_a_call_and_a_stream(origins, kind, connect):
    api = origins.start(tls=True)
    api.serve(answer(kind), path=kind.path)
    assert connect(api).ask() == "hi"
    assert KEY in str(api.requests[0].headers)
    events = [chunk(kind.event(text).encode()) for text in "hi"]
    api.serve(head(CHUNKED, "Content-Type: text/event-stream"), *events, chunk(b""), path=kind.path)
    assert connect(api).stream() == ["h", "i"]


def test_an_internal_base_url_is_refused(origins, kind, connect):
    internal = origins.internal()
    with pytest.raises(kind.module.APIConnectionError) as caught:
        connect(internal).ask()
    assert isinstance(caught.value.__cause__, Blocked)
    assert not is_retryable(caught.value)
    assert internal.connections == 0


def test_the_key_does_not_follow_a_redirect(origins, kind, connect):
    api, other = origins.start(tls=True), origins.start("other", tls=True)
    api.serve(redirect(other.serve(answer(kind)), status=303), path=kind.path)
    assert connect(api).ask() == "hi"
    assert KEY not in str(other.requests[0].headers)
