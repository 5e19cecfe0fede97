import json
import subprocess
import sys

import pytest

from safefetch.cli import main
from tests.reader.support import inside, typed

OPEN = ["--allow-network", "127.0.0.1"]
PAGE = "<title>T</title><h1>Grüße</h1><p hidden>SECRET</p>"
LONG = "".join(f"<p>Paragraph {number} of a long page.</p>" for number in range(2000))


def by_address(origin, *steps):
    return origin.serve(*steps).replace(origin.name, origin.address)


def test_read_prints_the_page_marked_as_untrusted(origins, capsys):
    url = by_address(origins.start(), typed(PAGE + LONG))
    assert main(["read", url, *OPEN]) == 0
    text = inside(capsys.readouterr().out)
    assert text.startswith(f"URL: {url}\nTitle: T\n\n# Grüße")
    assert "Paragraph 1999" in text
    assert main(["read", url, "--start", "2", "--max-chars", "7", *OPEN]) == 0
    assert capsys.readouterr().out.endswith("use start=9.\n")


def test_read_says_what_it_pruned_and_gives_the_whole_page_on_request(origins, capsys):
    html = '<meta http-equiv="refresh" content="9;url=/next"><nav>Menu</nav><p>Text'
    url = by_address(origins.start(), typed(html))
    main(["read", "--markdown", url, *OPEN])
    printed = capsys.readouterr()
    assert printed.out == "Text\n"
    assert "--whole-page" in printed.err
    assert "/next" in printed.err
    main(["read", "--markdown", "--whole-page", url, *OPEN])
    assert capsys.readouterr().out == "Menu\n\nText\n"


def test_read_prints_markdown_or_json(origins, capsys):
    origin = origins.start()
    url = by_address(origin, typed(PAGE))
    main(["read", "--markdown", url, *OPEN])
    assert capsys.readouterr().out == "# Grüße\n"
    main(["read", "--markdown", by_address(origin, typed("<p>")), *OPEN])
    assert "no text" in capsys.readouterr().err
    main(["read", "--json", url, *OPEN])
    fields = json.loads(capsys.readouterr().out)
    assert fields["title"] == "T"
    assert fields["hidden"] == [{"kind": "hidden_attribute", "text": "SECRET"}]


@pytest.mark.parametrize(
    ("response", "flags", "code", "message"),
    [
        (typed("a", "image/png"), OPEN, 1, "image/png"),
        (typed("a", status=500), OPEN, 1, "500"),
        (typed("a"), [*OPEN, "--json", "--start", "1"], 2, "--start"),
        (typed("a"), [*OPEN, "--budget-memory", "0"], 2, "budget_memory"),
        (typed("a"), [], 3, "Refused"),
        (typed("abc"), [*OPEN, "--budget-bytes", "1"], 4, "budget_bytes"),
    ],
)
def test_read_fails_in_one_line(origins, capsys, response, flags, code, message):
    assert main(["read", by_address(origins.start(), response), *flags]) == code
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


@pytest.mark.parametrize(
    ("missing", "arguments"), [("selectolax", ["read", "http://127.0.0.1:9"]), ("mcp", ["mcp"])]
)
def test_a_missing_extra_is_named(missing, arguments):
    code = f"import sys; sys.modules[{missing!r}] = None; from safefetch.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert f"the '{arguments[0]}' extra" in done.stderr
