"""Makes again the conversation from which a stored case was answered."""

from __future__ import annotations

from kvsplice.audit.cases import Case
from kvsplice.audit.preparation import Earlier, PreparedCase
from kvsplice.audit.rows import AuditRows
from kvsplice.audit.settings import require_same_rule
from kvsplice.conversation.conversation import Conversation
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.policies.cache import Reader
from kvsplice.policies.names import RECOMPUTE
from kvsplice.policies.policy import Policy
from kvsplice.store.model import ModelFolder
from kvsplice.store.old_formats import are_stored_tokens


def reopened(chat: Chat, folder: ModelFolder, name: str, policy: Policy, read: Reader) -> Conversation:
    """The case `name` as `policy` serves it. In a log, it meets the cache that the earlier requests have left."""
    records, settings = AuditRows(folder), folder.manifest.audit
    if name not in records.cases or settings is None:
        raise KvspliceError(f"{folder.path} has no audit case {name!r}. Its cases: {', '.join([*records.cases][:3])} …")
    if settings.layout != chat.layout:
        raise KvspliceError(f"{folder.path} was run with the layout {settings.layout}. Load the model with it.")
    require_same_rule(folder, policy, records.policies)
    cases = [_stored_case(records, name)]
    while cases[-1].follows is not None:
        cases.append(_stored_case(records, cases[-1].follows))

    earlier = None
    for case in reversed(cases):
        prepared = PreparedCase(chat, case, settings)
        if not are_stored_tokens(chat.pieces(prepared.transcript.visible), records.cases[str(case.id)].visible_tokens):
            raise KvspliceError(
                f"This model gives the case {case.id!r} other tokens than {folder.manifest.model} did. Load that model."
            )
        earlier = Earlier(prepared.transcript, prepared.served([policy], earlier, read=read))
    assert earlier
    served, row = earlier.served[policy.label], records.answers.get((name, policy.label))
    if row and row.stale != served.stale and row.choosing_tokens:
        raise KvspliceError(
            f"Here {policy.label} chooses other tokens of the case {name!r} than the stored row has. Rounding can do "
            "that in bfloat16. To see this choice, give the case's messages to `serve`."
        )
    return served.conversation


def _stored_case(records: AuditRows, name: str) -> Case:
    row = records.cases.get(name)
    if not (row and row.source):
        raise KvspliceError(
            f"{records.folder.path} lacks the messages of the case {name!r}. Rerun its audit, which adds them and "
            "computes nothing again."
        )
    cached, visible, reference = row.source.cached, row.source.visible, records.answers.get((name, RECOMPUTE))
    return Case.model_validate(
        {
            "id": row.case,
            "cached": cached.messages,
            "visible": visible.messages,
            "tools": visible.tools,
            "cached_tools": cached.tools or [],
            "chat_template_kwargs": visible.variables,
            "cached_chat_template_kwargs": cached.variables,
            "choices": list(reference.choice_log_probs or ()) if reference else [],
            "new_from": row.new_from,
            "cache_end": row.source.cache_end,
            "follows": row.source.follows,
        }
    )
