"""Table 1 of the study, for Qwen3-8B. These figures are published, not measured here."""

from __future__ import annotations

from typing import NamedTuple

SOURCE = "published: Qwen3-8B"


class Published(NamedTuple):
    """`cells` are own_full, off_cached, off_donor and off_recomputed; `contrast` is value, lo and hi."""

    n: int
    cells: tuple[float | None, float | None, float | None, float | None]
    contrast: tuple[float, float, float]
    verdict: str
    follows: str


PUBLISHED = {
    "FIT": Published(119, (1.0, 1.0, 0.001, 0.001), (0.995, 0.987, 1.0), "SUPPORT", "cache"),
    "COH": Published(119, (1.0, 1.0, 0.104, 0.086), (0.887, 0.847, 0.922), "secondary", "cache"),
    "OWN": Published(119, (1.0, 1.0, 0.977, 0.967), (8.47, 8.04, 8.91), "SUPPORT", "cache, weakly"),
    # From the study's text: its table has no such row.
    "OWN, adjusted": Published(119, (None, None, None, None), (6.28, 5.91, 6.65), "STANDS", ""),
    "EDIT": Published(119, (0.001, 0.0, 0.436, 0.43), (-10.43, -10.79, -10.07), "FIT-ROUTE", "cache, inverted"),
    # The last contrasts of WHICH-Q and of thinking stand in the study's text, not in its table.
    "WHICH-Q": Published(119, (0.992, 0.958, 0.059, 0.059), (0.891, 0.832, 0.941), "descriptive", "cache"),
    "VR": Published(119, (1.0, 1.0, 1.0, 1.0), (0.0, 0.0, 0.0), "RECORD", "record"),
    # The printed row is one column short. The text confirms that .017 is off_cached.
    "FIT, thinking": Published(60, (0.983, 0.017, 0.0, None), (8.5, 7.3, 10.1), "QUOTE-ONLY", "trace"),
}
