"""Agents' conversations as cases, the cache policies that may serve them, and the judging of their answers."""
