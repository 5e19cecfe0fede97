"""A response body, counted and decoded within the byte budget."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import httpx

from safefetch.errors import Phase, failure
from safefetch.http1.codings import Inflater, inflaters
from safefetch.rules.budget import Budget, Meter

MAX_LAYERS = 2
# Any other label is no coding at all: misconfigured servers put charsets and file types there.
_CODINGS = {b"gzip", b"deflate", b"br", b"zstd", b"compress", b"dcb", b"dcz", b"aes128gcm"}
_PACKAGES = {b"br": "brotli>=1.2", b"zstd": "backports.zstd"}


@lru_cache(maxsize=32)
def decodable(accept_encoding: bytes | None = None) -> bytes:
    """An Accept-Encoding value, cut down to what can be decoded. By default, all of that."""
    if accept_encoding is None:
        return b", ".join(inflaters())
    offers = (offer.strip() for offer in accept_encoding.split(b","))
    known = (*inflaters(), b"identity")
    kept = [offer for offer in offers if offer.partition(b";")[0].strip().lower() in known]
    return b", ".join(kept) or b"identity"


def content_codings(value: bytes) -> list[bytes]:
    """The codings in a Content-Encoding value, in the order that they come off."""
    names = (name.strip().removeprefix(b"x-") for name in reversed(value.lower().split(b",")))
    return [name for name in names if name in _CODINGS]


class BodyDecoder:
    """Meters the body as received, as decoded, and between any two layers."""

    def __init__(self, codings: list[bytes], budget: Budget, *, truncate: bool) -> None:
        self.truncated = False
        self._codings = codings
        self._budget = budget
        self._truncate = truncate
        self._layers: list[Inflater] = []  # made when the first byte arrives

    def expect(self, content_length: int) -> None:
        """Refuse a body that is declared too large, without reading it."""
        if content_length > self._budget.received.left and not self._truncate:
            raise self._budget.out_of_bytes()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The output for one piece of the body, in bounded steps that may be empty."""
        if not data:
            return iter(())
        if self._codings:
            if not self._layers:
                self._make_layers()
            return self._pass_through(0, data)
        allowed = self._budget.decoded.take(self._budget.received.take(data))
        self.truncated = allowed is not data and self._is_cut(allowed, data)
        return iter((allowed,))

    def finish(self, is_framed: bool) -> None:
        """The body has ended, where a length or chunks said if `is_framed`. So must each layer."""
        for layer in self._layers:
            if not layer.is_whole(is_framed):
                self.cut_short(self._undecodable("its compressed stream was cut short"))

    def cut_short(self, error: httpx.RequestError) -> None:
        """Raise `error`, unless the caller asked for whatever part of the body can be had."""
        if not self._truncate:
            raise error
        self.truncated = True

    def close(self) -> None:
        """Free the windows, which an error that is kept would otherwise keep."""
        self._layers = []

    def _make_layers(self) -> None:
        if len(self._codings) > MAX_LAYERS:
            raise self._undecodable(f"more than {MAX_LAYERS} layers of coding are not supported")
        for name in self._codings:
            if name not in inflaters():
                cure = f" until {_PACKAGES[name]} is installed" if name in _PACKAGES else ""
                why = f"its Content-Encoding, '{name.decode()}', is not supported{cure}"
                raise self._undecodable(why)
        self._layers = [inflaters()[name]() for name in self._codings]
        between = [Meter(self._budget.caps.budget_bytes) for _ in self._codings[1:]]
        self._meters = [self._budget.received, *between, self._budget.decoded]

    def _pass_through(self, depth: int, data: bytes) -> Iterator[bytes]:
        allowed = self._meters[depth].take(data)
        is_cut = self._is_cut(allowed, data)
        if depth == len(self._layers) or not allowed:
            yield allowed
        else:
            layer = self._layers[depth]
            try:
                for output in layer.feed(allowed):
                    yield from self._pass_through(depth + 1, output)
                    if self.truncated:
                        return
            except layer.error as error:
                raise self._undecodable(f"its compressed stream is damaged ({error})") from error
        self.truncated |= is_cut

    def _is_cut(self, allowed: bytes, data: bytes) -> bool:
        if len(allowed) == len(data):
            return False
        if not self._truncate:
            raise self._budget.out_of_bytes()
        return True

    def _undecodable(self, why: str) -> httpx.DecodingError:
        message = f"Could not decode the body from {self._budget.url.shown}: {why}."
        return failure(httpx.DecodingError, message, phase=Phase.RECEIVE)
