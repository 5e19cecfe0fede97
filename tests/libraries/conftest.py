"""Runs the recipes of docs/other-libraries.md as they are printed, against two local servers."""

import os
import re
from pathlib import Path

import pytest

from safefetch import Policy

PAGE = Path(__file__).parents[2] / "docs/other-libraries.md"
# Some of these libraries would otherwise call home, or look for a cloud's metadata service.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file that it finds
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def recipe():
    """The function or class of this name on the page. Skips if a library of its is missing."""

    def load(name, *libraries):
        for library in libraries:
            pytest.importorskip(library)
        blocks = re.findall(r"(?ms)^```py\n(.*?)^```", PAGE.read_text())
        (code,) = [block for block in blocks if re.search(rf"(?m)^(def|class) {name}\(", block)]
        exec(compile(code, f"{PAGE.name}: {name}", "exec"), names := {})
        return names[name]

    return load


def by_address(origin):
    """Other libraries do not ask the tests' resolver."""
    origin.url = origin.url.replace(origin.name, origin.address)
    return origin


@pytest.fixture
def public(origins):
    return by_address(origins.start())


@pytest.fixture
def internal(origins):
    return by_address(origins.internal())


@pytest.fixture
def policy(origins):
    """It allows no name, so the proxy looks nothing up whatever a library asks of it."""
    return Policy(allow_hosts=[origins.PUBLIC, origins.INTERNAL], allow_networks=[origins.PUBLIC])
