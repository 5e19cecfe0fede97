"""Taking images out of Markdown: a chat window that shows one calls the image's server."""

from __future__ import annotations

import re

_FENCE = re.compile(r"(?:[ >]|[-*+] |\d{1,9}[.)] )*+(`{3,}+(?!.*`)|~{3,}+)(.*)")
_CODE_OR_IMAGE = re.compile(
    r"\\.|(?<!`)(?P<ticks>`++)(?:[^`]{1,1000}+`*?){1,8}?(?<!`)(?P=ticks)(?!`)"
    r"|!\[(?P<alt>(?:[^\[\]\\]|\\.)*+)\]\((?:\\[()]|[^()]|\([^()]*+\))*+\)"
    r"|(?P<other>!(?=\[)|<(?=(?:img|image)\b))",
    re.IGNORECASE,
)


def without_images(markdown: str, media_type: str) -> str:
    """Replace images with their alt text, outside code. Other types than Markdown are left be."""
    if not media_type.endswith(("html", "xhtml+xml", "markdown", "/atom+xml", "/rss+xml")):
        return markdown
    if "![" not in markdown and "<im" not in markdown.lower():
        return markdown
    lines = markdown.split("\n")
    open_fence = ""
    for number, line in enumerate(lines):
        fence = _FENCE.match(line) if "```" in line or "~~~" in line else None
        if open_fence:
            if fence and fence[1].startswith(open_fence) and not fence[2].strip():
                open_fence = ""
        elif fence:
            open_fence = fence[1]
        elif "![" in line or "<" in line:
            # The second pass disarms an image that the first one's alt texts put together.
            lines[number] = _CODE_OR_IMAGE.sub(_disarmed, _CODE_OR_IMAGE.sub(_alt_text, line))
    return "\n".join(lines)


def disarmed(text: str) -> str:
    """Text that is not Markdown, with nothing in it that Markdown would take for an image."""
    return re.sub(r"<(?=(?:img|image)\b)", "&lt;", text, flags=re.IGNORECASE).replace("![", "! [")


def _alt_text(match: re.Match[str]) -> str:
    return match[0] if match["alt"] is None else match["alt"]


def _disarmed(match: re.Match[str]) -> str:
    if match["other"] == "<":
        return "&lt;"
    return f"! {match[0][1:]}" if match[0].startswith("!") else match[0]
