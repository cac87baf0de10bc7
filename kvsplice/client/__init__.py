"""A client for live OpenAI-compatible servers."""
