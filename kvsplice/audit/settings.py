"""Holds an audit to the settings and the policies that its folder's rows were made with."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from kvsplice.interventions.errors import KvspliceError
from kvsplice.policies.policy import Policy
from kvsplice.store.manifest import AuditSettings
from kvsplice.store.model import ModelFolder


def require_same_settings(run: ModelFolder, settings: AuditSettings) -> None:
    for name in AuditSettings.model_fields:
        theirs = getattr(run.manifest.audit or settings, name)
        if theirs != getattr(settings, name):
            flag = f"--{name.replace('_', '-')} {theirs}"
            raise KvspliceError(f"{run.path} holds an audit made with {flag}. Match it, or choose another --out.")


def record_policies(run: ModelFolder, policies: Iterable[Policy], stored: Collection[str]) -> None:
    """Note each policy's rule in the manifest. `stored` are the labels that the folder has rows of."""
    for policy in policies:
        require_same_rule(run, policy, stored)
        if rule := policy.rule:
            run.manifest.policy_rules[policy.label] = rule


def require_same_rule(run: ModelFolder, policy: Policy, stored: Collection[str]) -> None:
    if policy.label in stored and run.manifest.policy_rules.get(policy.label, "") != policy.rule:
        cause = "an earlier release's rule" if policy.is_built_in else "other code, or another version of Python"
        raise KvspliceError(f"{run.path} holds rows of {policy.label} that were made by {cause}. Use another folder.")
