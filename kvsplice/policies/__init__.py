"""Cache-reuse policies. Each takes a conversation that is in a cache to the state that answers the next request."""
