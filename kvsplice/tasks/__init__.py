"""One file for each kind of work that `kvsplice/run.py` runs."""
