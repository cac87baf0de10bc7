"""Links within the page: the addresses of its parts, and the glossary's terms, marked where they stand."""

from __future__ import annotations

import re
from urllib.parse import quote

from markupsafe import Markup, escape

from kvsplice.report.glossary import TERMS

# These are ordinary words too, and marking each use would bury the rest.
_EVERYDAY = {"cache", "record", "splice", "bed", "item", "case", "cut", "share", "reader", "window", "prefix", "text"}
_EVERYDAY |= {"gap", "note"}
_MARKED = {
    spelling: name for name in sorted(TERMS.keys() - _EVERYDAY) for spelling in (name, name[0].upper() + name[1:])
}
_TERM = re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, sorted(_MARKED, key=len, reverse=True)))})s?(?![\w-])")


def address(*parts: object) -> str:
    """Each part is escaped, so that a name which holds a slash or a question mark stays one part."""
    return "/".join(quote(str(part), safe="", errors="backslashreplace") for part in parts)


def term(name: str, shown: str | None = None) -> Markup:
    link = Markup('<a class="term" href="#{}" title="{}">{}</a>')
    return link.format(address("glossary", name), TERMS[name], shown or name)


def explained(text: str) -> Markup:
    """`text` escaped, with the first use of each term marked."""
    parts, seen, end = [], set(), 0
    for match in _TERM.finditer(text):
        if (name := _MARKED[match[1]]) not in seen:
            seen.add(name)
            parts += [escape(text[end : match.start()]), term(name, match[0])]
            end = match.end()
    return Markup().join([*parts, escape(text[end:])])


def named(text: str) -> Markup:
    """For a table's cell, which may hold a model's text: it is marked only if it is a name, such as `window:4`."""
    name = re.sub(r"(:\d+|, thinking| \(exploratory\))$", "", text)
    return term(name, text) if name in TERMS and (name != text or name not in _EVERYDAY) else escape(text)
