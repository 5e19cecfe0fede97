"""How much of real pages the reader keeps, and how fast it is.

    python -m benchmarks.reader [DIRECTORY] [--pages N]

DIRECTORY holds HTML pages; the default is Debian's python3-doc. What should survive is taken
from each page's main element with BeautifulSoup, which the reader does not use.
"""

import argparse
import random
import re
from collections import Counter
from pathlib import Path
from time import perf_counter

import markdownify
import readabilipy
from bs4 import BeautifulSoup

from safefetch.reader import read
from tests.support.origin import Origins, reply

PYTHON_DOCS = Path("/usr/share/doc/python3/html")
HTML = "Content-Type: text/html"
FENCED = re.compile(r"^([ >]*)(`{3,})[^`\n]*\n(.*?)^\1\2$", re.DOTALL | re.MULTILINE)
LINK_TARGET = re.compile(r"\]\((?:<[^>]*>|[a-z]+:[^\s)]*)\)")
LIST_MARKER_BEFORE_FENCE = re.compile(r"^[ >]*(?:(?:[-*+]|\d+\.) +)+(?=```)", re.MULTILINE)
INLINE_TAGS = {"a", "abbr", "b", "cite", "font", "i", "small", "span", "u", "var"}


def words(text):
    return Counter(re.findall(r"[^\W_]+", text))


def lines(code):
    return "\n".join(line.rstrip() for line in code.split("\n")).strip("\n")


def expected(html):
    """The words and the code blocks of the page's main text."""
    soup = BeautifulSoup(html, "html.parser")
    main = soup.select_one("[role=main], main") or soup.body or soup
    for element in main.select("script, style, noscript, template, [hidden]"):
        element.decompose()
    code = [lines(block.get_text()) for block in main.find_all("pre")]
    for element in main.find_all(lambda tag: tag.name not in INLINE_TAGS):
        element.insert_before(" ")
        element.insert_after(" ")
    return words(main.get_text()), Counter(filter(None, code))


def kept(markdown):
    markdown = LIST_MARKER_BEFORE_FENCE.sub(lambda marker: " " * len(marker[0]), markdown)
    code = [
        lines("\n".join(line[len(indent) :] for line in block.split("\n")))
        for indent, _, block in FENCED.findall(markdown)
    ]
    return words(LINK_TARGET.sub(" ", markdown)), Counter(code)


def with_markdownify(html):
    """readabilipy's Python mode; its other mode starts Node.js for each page."""
    article = readabilipy.simple_json_from_html_string(html, use_readability=False)
    return markdownify.markdownify(article["content"], heading_style="ATX")


def timed(function, *arguments, **options):
    started = perf_counter()
    return function(*arguments, **options), perf_counter() - started


def real_pages(origins, paths):
    origin, settings = origins.start(), origins.settings()
    read(origin.url, **settings)  # starts the worker
    totals = {"safefetch `read`, with the fetch": Counter(), "markdownify + readabilipy": Counter()}
    worst = dict.fromkeys(totals, 1.0)
    for path in paths:
        html = path.read_text(errors="replace")
        wanted_words, wanted_code = expected(html)
        document, seconds = timed(read, origin.serve(reply(html.encode(), HTML)), **settings)
        results = [(document.markdown, seconds), timed(with_markdownify, html)]
        for (name, total), (markdown, seconds) in zip(totals.items(), results, strict=True):
            found_words, found_code = kept(markdown)
            count = (wanted_words & found_words).total()
            total.update(seconds=seconds, words=count, all_words=wanted_words.total())
            total.update(code=(wanted_code & found_code).total(), all_code=wanted_code.total())
            worst[name] = min(worst[name], count / wanted_words.total() if wanted_words else 1)
    size = sum(path.stat().st_size for path in paths) / 1e6
    print(f"| {len(paths)} pages, {size:.1f} MB | Seconds | Words | Worst page | Code blocks |")
    print("| --- | --- | --- | --- | --- |")
    for name, total in totals.items():
        print(
            f"| {name} | {total['seconds']:.2f} | {total['words'] / total['all_words']:.2%} "
            f"| {worst[name]:.1%} | {total['code']} of {total['all_code']} |"
        )


def styled_page(count):
    rules = "".join(f"main .c{n} p{{color:#333;margin:{n % 9}px}}" for n in range(count))
    blocks = "".join(f"<div class=c{n}><p>Paragraph {n}</p></div>" for n in range(count))
    return f"<style>{rules}</style><main>{blocks}</main>"


def made_pages(origins):
    origin, settings = origins.start(), origins.settings()
    paragraph = "<p>Some <b>ordinary</b> text, with <a href='/a'>a link</a> in it.</p>\n"
    print("\n| Made-up page | Milliseconds |\n| --- | --- |")
    for name, html, repeats in [
        ("1 kB", paragraph * 15, 50),
        ("1 MB", paragraph * 15_000, 2),
        ("2,000 style rules, each for one element", styled_page(2_000), 2),
        ("20,000 style rules, each for one element", styled_page(20_000), 1),
        ("400,000 nested `div`s", "<div>" * 400_000 + "Deep", 1),
        ("400,000 nested `span`s", "<span>" * 400_000 + "Deep", 1),
    ]:
        url = origin.serve(reply(html.encode(), HTML))
        read(origin.url, **settings)
        seconds = min(timed(read, url, **settings)[1] for _ in range(repeats))
        print(f"| {name} | {seconds * 1000:,.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", nargs="?", type=Path, default=PYTHON_DOCS)
    parser.add_argument("--pages", type=int, default=60, help="how many to sample")
    args = parser.parse_args()
    paths = sorted(args.directory.resolve().rglob("*.html"))
    if not paths:
        parser.error(f"no HTML pages in {args.directory}; install python3-doc or name a directory")
    with Origins() as origins:
        real_pages(origins, random.Random(0).sample(paths, min(args.pages, len(paths))))
        made_pages(origins)


if __name__ == "__main__":
    main()
