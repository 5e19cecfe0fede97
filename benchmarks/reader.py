"""How much of real pages the reader keeps, and what it costs, beside trafilatura.

    python -m benchmarks.reader manual [DIRECTORY] [--pages N]
    python -m benchmarks.reader corpus DIRECTORY
    python -m benchmarks.reader made

`manual` reads HTML documentation, by default Debian's python3-doc. What should survive is taken
from each page's main element with BeautifulSoup, which the reader does not use.

`corpus` scores the main content. DIRECTORY holds `ID.html.gz` pages in UTF-8, and `truth.json.gz`,
which gives each ID a `url` and the `text` of its main content.

`made` times pages that are made to be large or awkward. CPU time includes the worker's, which is
read from /proc, so this runs on Linux only.
"""

import argparse
import gzip
import json
import random
import re
from collections import Counter
from pathlib import Path
from statistics import fmean, harmonic_mean, median
from time import process_time
from urllib.parse import urlsplit

import trafilatura
from bs4 import BeautifulSoup

from safefetch.reader import read
from tests.support.origin import Origins, reply

PYTHON_DOCS = Path("/usr/share/doc/python3/html")
HTML = "Content-Type: text/html; charset=utf-8"
FENCED = re.compile(r"^([ >]*)(`{3,})[^`\n]*\n(.*?)^\1\2$", re.DOTALL | re.MULTILINE)
LINK_TARGET = re.compile(r"\]\((?:<[^>]*>|[a-z]+:[^\s)]*)\)")
LIST_MARKER_BEFORE_FENCE = re.compile(r"^[ >]*(?:(?:[-*+]|\d+\.) +)+(?=```)", re.MULTILINE)
MARKUP_LETTERS = re.compile(r"</?su[bp]>|```\w+")
INLINE_TAGS = {"a", "abbr", "b", "cite", "font", "i", "small", "span", "u", "var"}


def words(text):
    return Counter(re.findall(r"[^\W_]+", text))


def letters(text):
    return "".join(re.findall(r"[^\W_]+", text))


def lines(code):
    return "\n".join(line.rstrip() for line in code.split("\n")).strip("\n")


def expected(html):
    """The words, the code blocks and the table rows of the page's main text."""
    soup = BeautifulSoup(html, "html.parser")
    main = soup.select_one("[role=main], main") or soup.body or soup
    for element in main.select("script, style, noscript, template, [hidden]"):
        element.decompose()
    code = [lines(block.get_text()) for block in main.find_all("pre")]
    for sign in main.select("a.headerlink"):
        sign.decompose()
    rows = [row.get_text() for row in main.find_all("tr")]
    for element in main.find_all(lambda tag: tag.name not in INLINE_TAGS):
        element.insert_before(" ")
        element.insert_after(" ")
    return (
        words(main.get_text()),
        Counter(filter(None, code)),
        list(filter(None, map(letters, rows))),
    )


def kept(markdown):
    markdown = LIST_MARKER_BEFORE_FENCE.sub(lambda marker: " " * len(marker[0]), markdown)
    code = [
        lines("\n".join(line[len(indent) :] for line in block.split("\n")))
        for indent, _, block in FENCED.findall(markdown)
    ]
    return words(LINK_TARGET.sub(" ", markdown)), Counter(code)


def cpu_seconds():
    """Used so far by this process and by its workers."""
    children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
    stats = [Path(f"/proc/{pid}/stat").read_text() for pid in " ".join(children).split()]
    ticks = sum(sum(map(int, stat.rpartition(")")[2].split()[11:13])) for stat in stats)
    return process_time() + ticks / 100


def timed(function, *arguments, **options):
    started = cpu_seconds()
    return function(*arguments, **options), cpu_seconds() - started


def readers(origins):
    """By name, functions from a page and its path to its Markdown and what a model is given."""
    origin, settings = origins.start(), origins.settings()

    def ours(html, path, **options):
        url = origin.serve(reply(html.encode(), HTML), path=path)
        document = read(url, **settings, **options)
        return document.markdown, document.for_model(max_chars=None)

    def peer(html, _path):
        text = trafilatura.extract(html, output_format="markdown", include_comments=False) or ""
        return text, text

    found = {
        "`read`": ours,
        "`read`, whole page": lambda html, path: ours(html, path, whole_page=True),
        "trafilatura": peer,
    }
    for reader in found.values():
        reader("<p>Its start is not counted.", "/")
    return found


def manual(origins, directory, count):
    paths = sorted(directory.resolve().rglob("*.html"))
    if not paths:
        raise SystemExit(f"no HTML pages in {directory}; install python3-doc or name a directory")
    paths = random.Random(0).sample(paths, min(count, len(paths)))
    contestants = readers(origins)
    totals, wanted = {name: Counter() for name in contestants}, Counter()
    for path in paths:
        html = path.read_text(errors="replace")
        all_words, all_code, all_rows = expected(html)
        wanted.update(words=all_words.total(), code=all_code.total(), rows=len(all_rows))
        for name, reader in contestants.items():
            (markdown, _), seconds = timed(reader, html, "/page.html")
            found_words, found_code = kept(markdown)
            text = letters(MARKUP_LETTERS.sub(" ", LINK_TARGET.sub(" ", markdown)))
            totals[name].update(
                seconds=seconds,
                words=(all_words & found_words).total(),
                code=(all_code & found_code).total(),
                rows=sum(row in text for row in all_rows),
            )
    print(f"| {len(paths)} pages | CPU seconds | Words | Code blocks | Table rows |")
    print("| --- | --- | --- | --- | --- |")
    for name, total in totals.items():
        print(
            f"| {name} | {total['seconds']:.1f} | {total['words'] / wanted['words']:.1%} "
            f"| {total['code']} of {wanted['code']} | {total['rows']} of {wanted['rows']} |"
        )


def runs_of_four_words(text):
    found = re.findall(r"\w+", text)
    return Counter(zip(found, found[1:], found[2:], found[3:], strict=False))


def corpus(origins, directory):
    """The measure is that of Scrapinghub's article extraction benchmark."""
    truth = json.loads(gzip.decompress((directory / "truth.json.gz").read_bytes()))
    print(f"| {len(truth)} pages | Precision | Recall | F1 | Median characters | CPU ms a page |")
    print("| --- | --- | --- | --- | --- | --- |")
    contestants = readers(origins)
    rows = {name: [] for name in contestants}
    for page, entry in truth.items():
        html = gzip.decompress((directory / f"{page}.html.gz").read_bytes()).decode()
        wanted = runs_of_four_words(entry["text"])
        for name, reader in contestants.items():
            (markdown, given), seconds = timed(reader, html, urlsplit(entry["url"]).path or "/")
            found = runs_of_four_words(LINK_TARGET.sub("]", markdown))
            shared = (found & wanted).total()
            precision = shared / found.total() if found else None
            rows[name].append((precision, shared / wanted.total(), len(given), seconds))
    for name, results in rows.items():
        precisions, recalls, lengths, seconds = zip(*results, strict=True)
        scores = fmean(each for each in precisions if each is not None), fmean(recalls)
        print(
            f"| {name} | {scores[0]:.3f} | {scores[1]:.3f} | {harmonic_mean(scores):.3f} "
            f"| {median(lengths):,.0f} | {1000 * fmean(seconds):.1f} |"
        )


def styled_page(count):
    rules = "".join(f"main .c{n} p{{color:#333;margin:{n % 9}px}}" for n in range(count))
    blocks = "".join(f"<div class=c{n}><p>Paragraph {n}</p></div>" for n in range(count))
    return f"<style>{rules}</style><main>{blocks}</main>"


def made_pages(origins):
    origin, settings = origins.start(), origins.settings()
    paragraph = "<p>Some <b>ordinary</b> text, with <a href='/a'>a link</a> in it.</p>\n"
    print("| Made-up page | CPU ms |\n| --- | --- |")
    for name, html, repeats in [
        ("1 kB", paragraph * 15, 200),
        ("1 MB", paragraph * 15_000, 2),
        ("2,000 style rules, each for one element", styled_page(2_000), 2),
        ("20,000 style rules, each for one element", styled_page(20_000), 1),
        ("400,000 nested `div`s", "<div>" * 400_000 + "Deep", 1),
        ("400,000 nested `span`s", "<span>" * 400_000 + "Deep", 1),
    ]:
        url = origin.serve(reply(html.encode(), HTML))
        read(origin.url, **settings)
        seconds = fmean(timed(read, url, **settings)[1] for _ in range(repeats))
        print(f"| {name} | {seconds * 1000:,.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", nargs="?", default="manual", choices=["manual", "corpus", "made"])
    parser.add_argument("directory", nargs="?", type=Path, default=PYTHON_DOCS)
    parser.add_argument("--pages", type=int, default=60, help="how many of a manual to sample")
    args = parser.parse_args()
    with Origins() as origins:
        if args.what == "manual":
            manual(origins, args.directory, args.pages)
        elif args.what == "corpus":
            corpus(origins, args.directory)
        else:
            made_pages(origins)


if __name__ == "__main__":
    main()
