"""Fetch URLs chosen by people and models you do not trust.

Start with `safe_fetch`. `Fetcher` holds settings and connections, `Client` and `SafeTransport`
guard httpx, and `Policy` says where requests may go. Every refusal is a `Blocked`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"

if TYPE_CHECKING:
    from safefetch.public import *  # noqa: F403
else:
    # The names all load when one is first used, so a command that needs none starts sooner.

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            public = import_module("safefetch.public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'safefetch' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
