"""Verdicts with no resolver and no socket behind them."""

from safefetch import Blocked, Policy
from safefetch.rules.url import parse_url
from safefetch.rules.verdicts import check_addresses, check_destination

PUBLIC = "93.184.215.14"


def judge(url, answers=(PUBLIC,), own=(), **fields):
    """The judged addresses, or the refusal."""
    policy = Policy(**fields)
    try:
        parsed = parse_url(url)
        check_destination(policy, parsed, own.__contains__)
        if parsed.address:
            return [parsed.address.text]
        return [a.text for a in check_addresses(policy, parsed, answers, own.__contains__)]
    except Blocked as error:
        return error


def verdict(url, answers=(PUBLIC,), own=(), **fields):
    return getattr(judge(url, answers, own, **fields), "reason", "allowed")


def url_of(address):
    return f"http://[{address}]/" if ":" in str(address) else f"http://{address}/"
