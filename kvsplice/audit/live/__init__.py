"""An audit's cases replayed on a live server, and the policy that predicts what it answered."""

from kvsplice.audit.live.records import is_server_audit
from kvsplice.audit.live.results import ServerAudit
from kvsplice.audit.live.summary import read_server_audit

__all__ = ["ServerAudit", "is_server_audit", "read_server_audit"]
