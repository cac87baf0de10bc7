"""Running jobs on an NDIF server."""
