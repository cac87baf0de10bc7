"""What beds are made of: cells, probes, and the contrasts between their measurements."""
