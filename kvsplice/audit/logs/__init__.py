"""Reads logs, traces and files of cases, in the formats in which users have them."""
