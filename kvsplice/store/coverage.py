"""How much a run folder holds of what it was asked for. A shard or an interrupted run is only a part."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Coverage:
    """A folder has finished `done` of the `asked` items or cases of one `result`."""

    result: str
    done: int
    asked: int
    shard: str | None
    unit: str = "items"

    @property
    def is_part(self) -> bool:
        return self.done < self.asked or self.shard is not None

    @property
    def counted(self) -> str:
        """Such as "45 of 120 items". A shard of an audit may not know how many the others have."""
        return f"{self.done} of {self.asked} {self.unit}" if self.done < self.asked else f"{self.done} {self.unit}"

    @property
    def warning(self) -> str | None:
        """What every output says of a part. It is None for a whole result."""
        if not self.is_part:
            return None
        if self.shard:
            remedy = f"This folder is shard {self.shard}: finish every shard, and join them with `kvsplice merge`."
        else:
            remedy = "Rerun its command to finish it."
        return f"Only a part: {self.counted} are measured for {self.result}. {remedy}"
