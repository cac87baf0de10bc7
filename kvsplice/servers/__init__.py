"""Live OpenAI-compatible servers: a client, and a test of whether their caches go stale."""

from kvsplice.servers.result import read_server_check

__all__ = ["read_server_check"]
