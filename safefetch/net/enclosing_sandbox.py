"""Lets a client inside one of our sandboxes connect to the placeholders that it is given."""

from __future__ import annotations

import json

from safefetch.rules import placeholders
from safefetch.rules.addresses import parse_address
from safefetch.rules.policy import Policy
from safefetch.rules.url import Url
from safefetch.rules.verdicts import Judged


def judged_outside(policy: Policy, url: Url, answers: list[str]) -> Judged | None:
    """A name's placeholder, if we are in a sandbox that judges its addresses as strictly as we do.

    None anywhere else, and the answers are then judged as the loopback addresses that they are.
    """
    if len(answers) != 1 or not placeholders.is_placeholder(answers[0]) or url.is_localhost:
        return None
    try:
        with open(placeholders.MARKER, "rb") as file:
            outer = Policy.from_mapping(json.load(file))
    except (OSError, ValueError):
        return None
    is_safe = placeholders.is_as_strict(outer, policy, url)
    return Judged((parse_address(answers[0]),)) if is_safe else None
