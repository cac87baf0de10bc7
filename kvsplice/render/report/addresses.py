"""The addresses of the page's parts, which are both element ids and URL fragments."""

from __future__ import annotations

from urllib.parse import quote


def address(*parts: object) -> str:
    """Each part is escaped, so that a name which holds a slash or a question mark stays one part."""
    return "/".join(quote(str(part), safe="", errors="backslashreplace") for part in parts)
