"""Runs any task: the model that it needs, its lock, its progress, its cost, and resuming it."""
