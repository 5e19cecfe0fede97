"""Ids that cannot be guessed, and that say which replica holds what they name.

An id is `REPLICA-SECRETTAG`. The tag is made with the token, which every replica has. So an id
that a model made up can never cause a request, and the token with it, to be sent anywhere.
"""

from __future__ import annotations

import hmac
import re
import secrets
from typing import NamedTuple

from safefetch.sandbox.remote_protocol import ID_PATTERN

MAX_REPLICA = 99_999
_TAG_DIGITS = 8


class ParsedId(NamedTuple):
    replica: int
    secret: str


class Ids:
    """Makes this replica's ids, and reads those of every replica."""

    def __init__(self, token: str, replica: int = 0) -> None:
        self._key, self.replica = token.encode(), replica

    def new(self) -> str:
        return self.label(secrets.token_hex(16))

    def label(self, secret: str) -> str:
        """The id for 32 hexadecimal digits that are already secret."""
        return self._tagged(f"{self.replica}-{secret}")

    def parse(self, text: str) -> ParsedId | None:
        """None for anything that no replica made."""
        if not re.fullmatch(ID_PATTERN, text):
            return None
        untagged = text[:-_TAG_DIGITS]
        if not hmac.compare_digest(text, self._tagged(untagged)):
            return None
        replica, _, secret = untagged.partition("-")
        return ParsedId(int(replica), secret)

    def _tagged(self, text: str) -> str:
        return text + hmac.new(self._key, text.encode(), "sha256").hexdigest()[:_TAG_DIGITS]
