"""What an audit of the suite runs, unless the user says otherwise."""

from __future__ import annotations

from collections.abc import Iterable

from kvsplice.interventions.models.architecture import Architecture
from kvsplice.policies.names import KEEP_ALL, PREFIX, Named, policies_for
from kvsplice.policies.policy import Policy
from kvsplice.prereg.comparison import read_comparison_plan

# An answer is judged by the likelier of two words, so its text is only there to be read.
SUITE_TOKENS = 6


def suite_policies(model: Architecture, named: Iterable[Named] | None) -> list[Policy]:
    """`prefix` is the cost to beat, and `keep-all` gives each case's control, so both always run."""
    controls = [PREFIX, KEEP_ALL]
    usual = [*controls, *read_comparison_plan().policies]
    return policies_for(model, None if named is None else [*controls, *named], usual)
