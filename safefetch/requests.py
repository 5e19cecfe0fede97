"""A `requests` session and adapter on safefetch's engine."""

from safefetch.adapters.requests import SafeAdapter, Session

__all__ = ["SafeAdapter", "Session"]
