"""Audits real transcripts under cache-reuse policies, in a simulation or on a live server."""
