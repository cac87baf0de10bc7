"""How much a run folder holds of a sweep that it was asked for."""

from __future__ import annotations

from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.sweep import sweep_design
from kvsplice.store.coverage import Coverage
from kvsplice.store.manifest import SweepRecord
from kvsplice.study.maps import mapped_items
from kvsplice.study.rows import Run


def sweep_coverage(run: Run, name: str, record: SweepRecord) -> Coverage:
    """That of the sweep's least measured unfinished site, since sites may have been asked for on different items."""
    kind, probe = QUESTIONS.kind(record.replies), record.read_probe
    counts = []
    for site in record.sites:
        asked = record.items_asked(site.name)
        counts.append((len(run.finished_items(kind, asked, sweep_design(probe, [site]))), asked))
    counts += [(len(mapped_items(run, record, mapped)), mapped.items) for mapped in record.maps]
    done, asked = min((count for count in counts if count[0] < count[1]), default=(record.items, record.items))
    return Coverage(f"the sweep of {name}", done, asked, run.manifest.shard)
