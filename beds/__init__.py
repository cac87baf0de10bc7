"""The pool, cells, probes and beds. Declarations only: no model calls, no writing and no torch."""
