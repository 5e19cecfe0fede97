"""Thin layers that put the guard beneath other HTTP clients."""
