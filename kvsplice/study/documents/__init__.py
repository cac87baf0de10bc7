"""The study's results in sentences and tables."""
