"""Beds and sweeps: their task, their rows, their results and their documents."""
