"""Measures what a run folder lacks, on a local or remote model."""
