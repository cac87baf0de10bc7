"""An audit on a live server: its task, its rows, its result and its document."""

from kvsplice.audit.live.result import read_server_audit

__all__ = ["read_server_audit"]
