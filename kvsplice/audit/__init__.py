"""Audits real transcripts under simulated cache-reuse policies."""
