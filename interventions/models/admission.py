"""Decides, before any weights load, whether the engine can splice a model correctly."""

from __future__ import annotations

from typing import Any

from kvsplice.interventions.models.architecture import Architecture, read_architecture


def admit(config: Any, name: str) -> Architecture:
    """Raises `KvspliceError`, with the cause, for a model that cannot be spliced correctly."""
    return read_architecture(config, name)
