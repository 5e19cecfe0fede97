"""A pydantic field for URLs that a policy allows."""

from safefetch.adapters.pydantic import SafeUrl

__all__ = ["SafeUrl"]
