"""The server check, which tests whether a live server's cache goes stale: its task, rows, result and document."""

from kvsplice.servers.result import read_server_check

__all__ = ["read_server_check"]
