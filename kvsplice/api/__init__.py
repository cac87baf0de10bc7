"""The Python API. Its public names are those of `kvsplice.__all__`."""
