"""The modules that travel to NDIF by value. They import only torch and each other."""

from kvsplice.interventions import splice
from kvsplice.interventions.execution import decoding, drafting, masks, passes, reading, writing

SHIPPED_MODULES = (splice, decoding, drafting, masks, passes, reading, writing)
