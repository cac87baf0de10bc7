"""What a language model's answers read when its K/V cache and its visible transcript disagree."""

from interventions.errors import KvspliceError
from kvsplice.api import Answer, Model, StaleState, load, load_run, run_bed
from kvsplice.provenance import VERSION

__version__ = VERSION
__all__ = ["Answer", "KvspliceError", "Model", "StaleState", "load", "load_run", "run_bed"]
