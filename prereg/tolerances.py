"""Judges the splice checks by their registered tolerances."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kvsplice.prereg.document import REGISTRY, RegistryFile

# bf16 logits step by as much as .25, so a gap can be exactly a limit, and float32's log-softmax then blurs it.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class CheckOutcome:
    check: str
    label: str
    """What was compared, in words."""
    observed: float
    limit: str
    """What `observed` must be, such as `<= 0.001`."""
    passed: bool


class Tolerances(RegistryFile):
    float32_nats: float
    floor_multiple: float
    reduced_min_nats: float
    reduced_max_nats: float
    self_splice_probability: float
    float32_distance: float
    reduced_distance: float
    min_distance_above_layer_0: float
    min_output_change: float

    def nats(self, noise_floor: float, dtype: str) -> float:
        """How far rounding alone may part two measurements of one thing."""
        if dtype == "float32":
            return self.float32_nats
        return min(max(self.floor_multiple * noise_floor, self.reduced_min_nats), self.reduced_max_nats)

    def judge(self, measured: Mapping[str, float], dtype: str) -> list[CheckOutcome]:
        """One outcome for each check in `measured`, which comes from `measure_splice`."""
        nats = self.nats(measured["noise_floor"], dtype)
        if dtype == "float32":
            floor, distance = self.float32_nats, self.float32_distance
        else:
            floor, distance = self.reduced_max_nats, self.reduced_distance
        checks = {
            "noise_floor": ("packed against alone (nats)", "<=", floor),
            "self_splice": ("own K/V spliced back (probability)", "<=", self.self_splice_probability),
            "whole_pass": ("whole Q pass recovers own_full (nats)", "<=", nats),
            "decoding": ("decoding against scoring (nats)", "<=", nats),
            "moved_keys": ("whole conversation moved (nats)", "<=", nats),
            "span_to_source": ("span's K/V equal its source's", "<=", distance),
            "span_layer_0": ("K/V equal across sources at layer 0", "<=", distance),
            "span_above_layer_0": ("K/V differ across sources above it", ">", self.min_distance_above_layer_0),
            "output_change": ("the splice changes the output (KL)", ">", self.min_output_change),
        }
        return [
            CheckOutcome(
                check=name,
                label=label,
                observed=measured[name],
                limit=f"{sign} {limit:g}",
                passed=measured[name] <= limit * (1 + _ROUNDING) if sign == "<=" else measured[name] > limit,
            )
            for name, (label, sign, limit) in checks.items()
            if name in measured
        ]


def read_tolerances() -> Tolerances:
    return Tolerances.read(REGISTRY / "checks.toml")
