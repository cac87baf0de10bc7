"""Live OpenAI-compatible servers: a client, and a test of whether their caches go stale."""

from kvsplice.servers.records import is_server_check
from kvsplice.servers.result import ServerCheck, read_server_check

__all__ = ["ServerCheck", "is_server_check", "read_server_check"]
