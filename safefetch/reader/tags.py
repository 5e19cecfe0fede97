"""Sets of HTML tag names that several stages share."""


def names(spaced: str) -> frozenset[str]:
    """A long set of tag or keyword names, written as text so that it stays readable."""
    return frozenset(spaced.split())


HEADINGS = names("h1 h2 h3 h4 h5 h6")
# Those that flow within a line of text, unless a style says otherwise.
INLINE = names(
    "a abbr acronym b bdi bdo big cite code data del dfn em font i img ins kbd label mark nobr "
    "q rp rt ruby s samp small span strike strong sub sup time tt u var wbr"
)
