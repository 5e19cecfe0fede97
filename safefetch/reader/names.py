"""Long sets of tag and keyword names, written as text so that they stay readable."""


def names(spaced: str) -> frozenset[str]:
    return frozenset(spaced.split())
