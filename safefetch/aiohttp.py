"""A guarded aiohttp session."""

from safefetch.adapters.aiohttp import ClientSession
from safefetch.adapters.aiohttp_response import ClientResponse

__all__ = ["ClientResponse", "ClientSession"]
