"""Parsing the README and the pages under docs/."""

import re

from markdown_it import MarkdownIt
from requirements import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def _parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_code_blocks(page):
    """Each code block's language and text."""
    return [(token.info, token.content) for token in _parse_tokens(page) if token.type in ("fence", "code_block")]


def list_commands(page):
    return [
        command for language, text in list_code_blocks(page) if language == "sh" for command in split_commands(text)
    ]


def split_commands(script):
    """A shell script's commands, with continuation lines joined and comments removed."""
    return re.findall(r"^(?!#)(.+?)(?: +# .*)?$", script.replace("\\\n", ""), re.MULTILINE)


def list_links(page):
    inline_tokens = [child for token in _parse_tokens(page) for child in token.children or ()]
    return [target for token in inline_tokens if (target := token.attrGet("href") or token.attrGet("src"))]


def list_anchors(page):
    """The anchors that GitHub generates for the headings."""
    tokens = _parse_tokens(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
