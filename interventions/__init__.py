"""Token layout, states, batching and backends. Importing this package does not import torch."""
