"""TLS contexts, each built once.

`ssl.SSLContext` is neither subclassed nor tested for here, since gevent replaces it, and may do so
after this is imported.
"""

from __future__ import annotations

import os
import ssl
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from safefetch.settings import Certificate, Verify


class _Recipe(NamedTuple):
    store: str | None  # None to verify nothing
    cert: tuple[Any, ...] = ()
    cert_times: tuple[int, ...] = ()  # so that a renewed certificate is loaded
    checks_name: bool = True


_recipes: WeakKeyDictionary[ssl.SSLContext, _Recipe] = WeakKeyDictionary()


def context_for(verify: Verify, cert: Certificate | None = None) -> ssl.SSLContext:
    """The context for the `verify` and `cert` settings."""
    files = () if not cert else tuple(cert) if isinstance(cert, tuple | list) else (cert,)
    if isinstance(verify, bool | str | os.PathLike):
        times = tuple([os.stat(file).st_mtime_ns for file in files[:2] if file])
        return _build(_Recipe(_trust_store(verify), files, times))
    if files:
        # It could not be taken out again, so any origin that a redirect led to would be offered it.
        raise TypeError("cert= would stay in the context given as verify=; give verify= a path")
    return verify


def without_certificate(context: ssl.SSLContext) -> ssl.SSLContext:
    """The same trust, for another origin. A caller's own context is used as it is."""
    recipe = _recipes.get(context)
    return _build(_Recipe(recipe.store)) if recipe and recipe.cert else context


def without_name_check(context: ssl.SSLContext) -> ssl.SSLContext | None:
    """One that verifies the chain alone, if we built this one and it checks names."""
    recipe = _recipes.get(context)
    return _build(recipe._replace(checks_name=False)) if recipe and recipe.store else None


def _trust_store(verify: bool | str | os.PathLike[str]) -> str | None:
    if verify is False:
        return None
    if verify is not True:
        return os.fspath(verify)
    return os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or _certifi()


@lru_cache(maxsize=1)
def _certifi() -> str:
    import certifi

    return certifi.where()


@lru_cache(maxsize=32)
def _build(recipe: _Recipe) -> ssl.SSLContext:
    # Not create_default_context, which writes session keys to $SSLKEYLOGFILE.
    context, store = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), recipe.store
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.check_hostname = recipe.checks_name and store is not None
    if store is None:
        context.verify_mode = ssl.CERT_NONE
    elif os.path.isfile(store):
        context.load_verify_locations(cafile=store)
    elif all(map(os.path.isdir, store.split(os.pathsep))):
        for directory in store.split(os.pathsep):
            context.load_verify_locations(capath=directory)
    else:
        raise ValueError(f"no trust store at {store!r}: see verify=, SSL_CERT_FILE, SSL_CERT_DIR")
    if recipe.cert:
        context.load_cert_chain(*recipe.cert)
    _recipes[context] = recipe
    return context
