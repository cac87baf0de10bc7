"""Reads the plan that a Python call is given."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvsplice.beds.catalogue import PlanText
from kvsplice.interventions.errors import KvspliceError

Plan = str | Path | Mapping[str, Any]
"""A built-in bed's name, a TOML file, or a dictionary with that file's keys."""


def read_plan(plan: Plan) -> str | Path | PlanText:
    """A dictionary is written as TOML, which is how its folder will keep it."""
    import tomlkit

    if isinstance(plan, str | Path):
        return plan
    if not isinstance(plan, Mapping):
        raise KvspliceError(
            f"A plan is a bed's name, a TOML file or a dictionary, and this is a {type(plan).__name__}."
        )
    try:
        return PlanText(tomlkit.dumps(dict(plan)))
    except (TypeError, ValueError) as error:
        raise KvspliceError(f"A plan holds only texts, numbers, dates, lists and dictionaries: {error}.") from None
