"""Estimates and their intervals. Nothing here knows about models or beds."""
