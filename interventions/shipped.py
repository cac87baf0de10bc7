"""The modules that travel to NDIF by value. They import only torch and each other."""

from kvsplice.interventions import splice

SHIPPED_MODULES = (splice,)
