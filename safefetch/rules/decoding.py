"""A response body, counted and decoded within the byte budget."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import httpx

from safefetch.errors import failure
from safefetch.rules.budget import Budget, Meter
from safefetch.rules.codings import inflaters
from safefetch.rules.text import printable

MAX_LAYERS = 2
# Misconfigured servers put a charset, a mail encoding or an upload's label here, and mean none.
_NO_CODING = {
    b"", b"identity", b"none", b"binary", b"7bit", b"8bit", b"utf-8", b"utf8", b"aws-chunked",
}  # fmt: skip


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
    names = (name.strip() for name in reversed(value.lower().split(b",")))
    return [b"gzip" if name == b"x-gzip" else name for name in names if name not in _NO_CODING]


class BodyDecoder:
    """Meters the body as received, as decoded, and between any two layers."""

    def __init__(self, codings: list[bytes], budget: Budget, *, truncate: bool) -> None:
        self.truncated = False
        self._codings = codings
        self._budget = budget
        self._truncate = truncate
        self._layers = [inflaters()[name]() for name in codings[:MAX_LAYERS] if name in inflaters()]
        between = [Meter(budget.caps.budget_bytes) for _ in codings[1:MAX_LAYERS]]
        self._meters = [budget.received, *between, budget.decoded]
        self._is_empty = True

    def expect(self, content_length: int) -> None:
        """Refuse a body that is declared too large, without reading it."""
        if content_length > self._budget.received.left and not self._truncate:
            raise self._budget.out_of_bytes()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The output for one piece of the body, in bounded steps that may be empty."""
        if not data:
            return iter(())
        self._is_empty = False
        if len(self._layers) != len(self._codings):
            names = printable(b", ".join(self._codings).decode("latin-1"), limit=60)
            raise self._undecodable(f"its Content-Encoding, '{names}', is not supported")
        if self._layers:
            return self._pass_through(0, data)
        allowed = self._budget.decoded.take(self._budget.received.take(data))
        self.truncated = self._is_cut(allowed, data)
        return iter((allowed,))

    def finish(self) -> None:
        """The body has ended: every layer must have ended too."""
        if not self._is_empty and not all(layer.complete for layer in self._layers):
            raise self._undecodable("its compressed stream was cut short")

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
        return failure(httpx.DecodingError, message)
