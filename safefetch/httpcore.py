"""Network backends that guard a stock httpcore pool, its HTTP/2 included."""

from safefetch.adapters.httpcore import AsyncSafeBackend, SafeBackend

__all__ = ["AsyncSafeBackend", "SafeBackend"]
