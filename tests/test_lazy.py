import importlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["safefetch", "safefetch.sandbox"])
def test_every_public_name_loads(name):
    package = importlib.import_module(name)
    assert [each for each in package.__all__ if not hasattr(package, each)] == []
    assert set(package.__all__) <= set(dir(package))
    with pytest.raises(AttributeError, match="has no attribute 'missing'"):
        package.missing  # noqa: B018


def test_importing_the_package_loads_no_client():
    code = "import sys, safefetch, safefetch.cli, safefetch.sandbox.quotas; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"asyncio", "safefetch.net"}.isdisjoint(loaded)
