"""The transports and clients for httpx2, on the same engine."""

from safefetch.adapters.httpx2 import AsyncClient, AsyncSafeTransport, Client, SafeTransport

__all__ = ["AsyncClient", "AsyncSafeTransport", "Client", "SafeTransport"]
