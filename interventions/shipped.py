"""The modules that travel to NDIF by value. They import only torch and each other."""

from kvsplice.interventions import splice
from kvsplice.interventions.execution import decoding, masks, passes, reading

SHIPPED_MODULES = (splice, decoding, masks, passes, reading)
