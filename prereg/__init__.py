"""Registry entries, one TOML file a bed, and the code that applies their rules."""
