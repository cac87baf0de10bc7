"""Timings, memory peaks and simulations. None of this is a test."""
