"""Characters that a model reads and a person does not."""

from __future__ import annotations

import re
from collections.abc import Callable

_BLACK_FLAG = "\U0001f3f4"
_TAG_BASE = 0xE0000
# Only these three are drawn. Any other "flag" would be a place to carry text.
_FLAG_TAILS = {
    "".join(chr(_TAG_BASE + ord(letter)) for letter in f"{region}\x7f")
    for region in ("gbeng", "gbsct", "gbwls")
}
_READABLE_TAGS = {_TAG_BASE + code: code if 32 <= code < 127 else None for code in range(128)}

_CONTROLS = "\x00-\x08\x0e-\x1f\x7f-\x9f"
_SELECTORS = "\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef"
_DIRECTION = "\u061c\u200e\u200f\u202a-\u202c\u2066-\u2069"
_INVISIBLE = (
    f"{_SELECTORS}{_DIRECTION}\u00ad\u034f\u115f\u1160\u17b4\u17b5\u200b-\u200d\u202d\u202e"
    "\u2060-\u2065\u206a-\u206f\u3164\ufeff\uffa0\ufff0-\ufffb"
    "\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0080-\U000e00ff\U000e01f0-\U000e0fff"
)
_TAGS = "\U000e0000-\U000e007f"

_PLAIN_ASCII = b"\t\n" + bytes(range(32, 127))
_ANY = re.compile(f"[\r\x0b\x0c{_CONTROLS}{_INVISIBLE}{_TAGS}]")
_UNSEEN = re.compile(
    r"(?P<control>(?:"
    r"(?:\x1b\[|\x9b)[0-?]*+[ -/]*+[@-~]"  # colours and cursor movement
    r"|(?:\x1b[\]PX^_]|[\x90\x98\x9d-\x9f])[^\x07\x1b\x90-\x9f\n]*+(?:\x07|\x1b\\|\x9c)"  # titles
    rf"|\x1b[()][0-~]|[{_CONTROLS}])++)"
    f"|(?P<tags>[{_TAGS}]++)"
    f"|[{_INVISIBLE}]++"
)
_LINE_END = re.compile("\r\n?|[\x0b\x0c]")
# What writing needs between two characters: a few marks, never a run long enough to say something.
_SHAPING = re.compile(f"[\ufe0e\ufe0f\u034f]?[\u200c\u200d]{{0,2}}[{_DIRECTION}]{{0,3}}")
# The other selectors hold up to a byte each, so they stay only after a character that has variants.
_VARIANT = re.compile(
    "[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff][\ufe00-\ufe02\U000e0100-\U000e011f]"
    "|[\u1820-\u18aa][\u180b-\u180f]{1,2}\u200d?"  # Mongolian
    "|[\u1000-\u109f\u2100-\u2aff\u3001\u3002\uff01-\uff1f\U0001d49c-\U0001d4cf][\ufe00\ufe01]"
)
_DIRECTION_ONLY = re.compile(f"[{_DIRECTION}]{{1,4}}")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u061b\u061d-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")  # Thai to Khmer
_TYPOGRAPHY = {"\u00ad", "\u200b", "\u2060", "\ufeff"}


def without_unseen(text: str, report: Callable[[str, str], None]) -> str:
    """`text` with plain line ends and no unseen characters. `report` gets each kind and run."""
    # Deleting bytes is many times faster than searching, and most text is nearly all ASCII.
    unusual = text.encode(errors="surrogatepass").translate(None, _PLAIN_ASCII)
    if not _ANY.search(unusual.decode(errors="surrogatepass")):
        return text
    text = _LINE_END.sub("\n", text)
    has_right_to_left = bool(_RIGHT_TO_LEFT.search(text))

    def judge(match: re.Match[str]) -> str:
        run = match[0]
        before = text[match.start() - 1] if match.start() else ""
        if match.lastgroup == "control":
            report("control_characters", ascii(run)[1:-1])
        elif match.lastgroup == "tags":
            if before == _BLACK_FLAG and run[:6] in _FLAG_TAILS:
                if run[6:]:
                    report("tag_characters", run[6:].translate(_READABLE_TAGS))
                return run[:6]
            report("tag_characters", run.translate(_READABLE_TAGS))
        elif _DIRECTION_ONLY.fullmatch(run):
            if has_right_to_left:
                return run
            report("invisible_characters", ascii(run)[1:-1])
        elif _is_spelling(before, run, text[match.end() : match.end() + 1]):
            return run
        elif run not in _TYPOGRAPHY:  # one alone is a hint about line breaks, and says nothing
            report("invisible_characters", ascii(run)[1:-1])
        return ""

    return _UNSEEN.sub(judge, text)


def _is_spelling(before: str, run: str, after: str) -> bool:
    neighbours = before + after
    if _VARIANT.fullmatch(before + run):
        return True
    if run == "\u200b":
        return bool(_UNSPACED_SCRIPT.search(neighbours))
    return not neighbours.isascii() and bool(_SHAPING.fullmatch(run))


def one_line(text: str, report: Callable[[str, str], None] = lambda _kind, _run: None) -> str:
    """`text` as a title or a label: seen characters only, on one line."""
    if not text.isascii() or text.encode().translate(None, _PLAIN_ASCII):
        text = without_unseen(text, report)
    elif "\n" not in (text := text.strip()) and "\t" not in text and "  " not in text:
        return text
    return " ".join(text.split())
