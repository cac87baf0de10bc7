"""The proof that admits a model: the engine against plain transformers, on a tiny model of the same config."""
