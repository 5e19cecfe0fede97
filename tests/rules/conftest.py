import sys

import pytest


@pytest.fixture(autouse=True)
def empty_caches():
    """Or a result from an earlier test would hide a mutant."""
    for name, module in list(sys.modules.items()):
        if name.startswith("safefetch.rules."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
