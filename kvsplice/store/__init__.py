"""Run folders: reading them, and writing to them without losing anything."""
