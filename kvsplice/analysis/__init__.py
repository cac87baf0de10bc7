"""From stored measurements to results. Needs no weights."""
