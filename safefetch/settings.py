"""The keyword arguments of every interface, each declared once with its default and meaning.

Type checkers read the `TypedDict`s, `help()` gets its text from them through `documented`, and
`check_names` refuses any other keyword at run time.
"""

import os
import ssl
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from inspect import Parameter, cleandoc, signature
from typing import Annotated, Any, TypedDict, TypeVar

import httpx

from safefetch.decisions import OnDecision
from safefetch.rules.budget import Caps
from safefetch.rules.policy import Policy

UrlLike = str | httpx.URL
Resolver = Callable[[str], Iterable[str] | Awaitable[Iterable[str]]]
Verify = ssl.SSLContext | bool | str | os.PathLike[str]
Certificate = str | os.PathLike[str] | tuple[str, str] | tuple[str, str, str]
ProxySetting = str | httpx.URL | httpx.Proxy
SocketOptions = Iterable[tuple[Any, ...]]
FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_CAPS = Caps()


class DestinationOptions(TypedDict, total=False):
    """What decides where a connection may go."""

    policy: Annotated[Policy | None, None, "Where a request may go. By default, any public host."]
    resolver: Annotated[
        Resolver | None,
        None,
        "A function from a host name to its addresses, in place of the system's. It may run on "
        "a worker thread. The async interfaces also take an async one.",
    ]
    proxy: Annotated[
        ProxySetting | None,
        None,
        'The URL of a proxy to connect through, or "env" to use the proxy variables.',
    ]
    proxy_resolves: Annotated[
        bool, False, "Send the proxy names, not judged addresses. It must then enforce the policy."
    ]
    on_decision: Annotated[
        OnDecision | None, None, "Called with a `Decision` for each allow and each refusal."
    ]


class RouteOptions(DestinationOptions, total=False):
    """The same, with whom TLS trusts."""

    verify: Annotated[
        Verify,
        True,
        "Whom to trust: True for SSL_CERT_FILE, SSL_CERT_DIR or else certifi; a path; an "
        "`ssl.SSLContext`; or False to verify nothing. It does not apply to a proxy.",
    ]
    cert: Annotated[
        Certificate | None,
        None,
        "A client certificate for the first origin: a file, or (file, key file[, password]).",
    ]


class ChainOptions(TypedDict, total=False):
    """What one redirect chain may spend and send."""

    max_hops: Annotated[int, _CAPS.max_hops, "The most requests in a chain, the first included."]
    budget_bytes: Annotated[
        int | None,
        _CAPS.budget_bytes,
        "The most body bytes over the whole chain, as received and as decoded. None lifts it.",
    ]
    budget_seconds: Annotated[
        float | None,
        _CAPS.budget_seconds,
        "One deadline for everything, from the lookup to the last byte. None lifts it.",
    ]
    send_credentials: Annotated[
        bool,
        False,
        "Send Authorization, Cookie, API keys and user:password@ to the first origin. They "
        "never follow a redirect elsewhere. Clients and transports have it on by default.",
    ]


class Settings(RouteOptions, ChainOptions, total=False):
    """What every HTTP interface takes."""


class PlanOptions(ChainOptions, total=False):
    """What a `Fetcher` holds as defaults, and a call may override."""

    headers: Annotated[
        Mapping[str, str] | Sequence[tuple[str, str]] | None,
        None,
        "Request headers. Internal ones, such as X-Forwarded-For, are never sent.",
    ]
    auth: Annotated[
        tuple[str, str] | httpx.Auth | None,
        None,
        "(user, password) or an `httpx.Auth`, for the first origin. It needs no send_credentials.",
    ]
    follow_redirects: Annotated[bool, True, "When off, a redirect is returned with its body."]
    content_types: Annotated[
        Iterable[str] | None,
        None,
        'Refuse any other type of response before reading it; such as ["image/png", "text/*"].',
    ]
    truncate: Annotated[
        bool,
        False,
        "Return a body that is over budget_bytes, or that the server cut short, with "
        "`truncated` set, where it would be an error.",
    ]


class RequestOptions(PlanOptions, total=False):
    """What one call of a `Fetcher` takes."""

    method: Annotated[str | None, None, "By default GET, or POST when there is a body."]
    params: Annotated[Any, None, "Added to the URL's own query."]
    content: Annotated[
        str | bytes | Iterable[bytes] | AsyncIterable[bytes] | None, None, "The request's body."
    ]
    json: Annotated[Any, None, "A body to send as JSON."]
    data: Annotated[Mapping[str, Any] | None, None, "A body to send as a form."]
    files: Annotated[Any, None, "Files to send as a multipart form, as in httpx."]


class FetcherOptions(RouteOptions, PlanOptions, total=False):
    """What a `Fetcher` takes."""

    limits: Annotated[
        httpx.Limits | None, None, "Bounds on busy and idle connections, in place of the pool's."
    ]


class FetchOptions(RouteOptions, RequestOptions, total=False):
    """What `safe_fetch` takes."""


def check_names(options: Mapping[str, Any], known: Any) -> None:
    """`known` is one of the TypedDicts above. A misspelt limit must not be silently ignored."""
    if not known.__optional_keys__.issuperset(options):
        name = min(options.keys() - known.__optional_keys__)
        hint = "; the time limit is budget_seconds" if name == "timeout" else ""
        raise TypeError(f"unexpected keyword argument {name!r}{hint}")


def caps_from(options: Mapping[str, Any], defaults: Caps = _CAPS) -> Caps:
    """The three budgets, validated."""
    return Caps._make(map(options.get, Caps._fields, defaults)).validated()


def documented(known: Any, **own_defaults: object) -> Callable[[FunctionT], FunctionT]:
    """Spell a TypedDict's keywords out in a function's signature and docstring, for `help()`."""

    def decorate(function: FunctionT) -> FunctionT:
        given = signature(function)
        parameters = [each for each in given.parameters.values() if each.kind != each.VAR_KEYWORD]
        lines = [cleandoc(function.__doc__ or ""), "", "Keyword Args:"]
        for name, annotation in known.__annotations__.items():
            default, meaning = annotation.__metadata__
            parameters.append(
                Parameter(name, Parameter.KEYWORD_ONLY, default=own_defaults.get(name, default))
            )
            lines.append(f"    {name}: {meaning}")
        function.__doc__ = "\n".join(lines)
        vars(function)["__signature__"] = given.replace(parameters=parameters)
        return function

    return decorate
