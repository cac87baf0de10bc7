"""What a language model's answers read when its K/V cache and its visible transcript disagree."""

from pathlib import Path as _Path

# A wheel holds beds/, interventions/, prereg/ and stats/ inside this package. In a checkout they stand beside it.
if not (_Path(__file__).parent / "interventions").is_dir():
    __path__.append(str(_Path(__file__).parents[1]))

from kvsplice.api.cells import BedItem
from kvsplice.api.effect_maps import plot_effect_map
from kvsplice.api.loading import load
from kvsplice.api.model import Model
from kvsplice.api.questions import Answer
from kvsplice.api.runs import analyse, load_maps, load_run, plot_bed, run_audit, run_bed, write_report
from kvsplice.api.state import StaleState
from kvsplice.interventions.errors import KvspliceError
from kvsplice.policies.policy import Policy
from kvsplice.provenance import VERSION

__version__ = VERSION
__all__ = [
    "Answer",
    "BedItem",
    "KvspliceError",
    "Model",
    "Policy",
    "StaleState",
    "analyse",
    "load",
    "load_maps",
    "load_run",
    "plot_bed",
    "plot_effect_map",
    "run_audit",
    "run_bed",
    "write_report",
]
