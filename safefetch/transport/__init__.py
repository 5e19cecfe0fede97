"""Transports and clients for httpx. `safefetch.httpx2` binds the same code to httpx2."""
