"""The egress proxy: the same `Policy`, enforced on code that does not use the library."""

from safefetch.proxy.access import Access, Client
from safefetch.proxy.limits import Limits
from safefetch.proxy.local import LocalProxy, local_proxy
from safefetch.proxy.server import Proxy

__all__ = ["Access", "Client", "Limits", "LocalProxy", "Proxy", "local_proxy"]
