"""TLS contexts, each built once."""

from __future__ import annotations

import os
import ssl
from functools import lru_cache

Verify = ssl.SSLContext | bool | str | os.PathLike[str]
Certificate = str | tuple[str, str] | tuple[str, str, str]


class OwnContext(ssl.SSLContext):
    """One that we built, and so can build again."""

    recipe: tuple[str | None, Certificate | None]
    _twin: ssl.SSLContext | None = None

    def without_name_check(self) -> ssl.SSLContext:
        """Verifies the chain alone. Whoever uses it must check the name."""
        if self._twin is None:
            twin = _new_context(*self.recipe)
            twin.check_hostname = False
            self._twin = twin
        return self._twin


def context_for(verify: Verify, cert: Certificate | None = None) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        return _with_certificate(verify, cert)
    store = _trust_store(verify)
    return _new_context(store, cert) if cert else _shared_context(store, None)


def _with_certificate(context: ssl.SSLContext, cert: Certificate | None) -> ssl.SSLContext:
    if cert:
        context.load_cert_chain(*((cert,) if isinstance(cert, str) else cert))
    return context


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


def _new_context(store: str | None, cert: Certificate | None) -> ssl.SSLContext:
    # Not create_default_context, which writes session keys to $SSLKEYLOGFILE.
    context = OwnContext(ssl.PROTOCOL_TLS_CLIENT)
    context.recipe = (store, cert)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if store is None:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    elif os.path.isfile(store):
        context.load_verify_locations(cafile=store)
    elif all(map(os.path.isdir, store.split(os.pathsep))):
        for directory in store.split(os.pathsep):
            context.load_verify_locations(capath=directory)
    else:
        raise ValueError(f"no trust store at {store!r}: see verify=, SSL_CERT_FILE, SSL_CERT_DIR")
    return _with_certificate(context, cert)


_shared_context = lru_cache(maxsize=8)(_new_context)
