"""The record of a cell's requests, bounded however many it makes."""

from __future__ import annotations

from safefetch.decisions import Decision

MAX_KEPT = 1000
OTHER = "other"


class Tally:
    """The first decisions in full, and a count of all of them by origin."""

    def __init__(self) -> None:
        self.decisions: list[Decision] = []
        self.counts: dict[str, int] = {}

    def add(self, decision: Decision) -> None:
        if len(self.decisions) < MAX_KEPT:
            self.decisions.append(decision)
        origin = decision.url or OTHER
        if origin not in self.counts and len(self.counts) >= MAX_KEPT:
            origin = OTHER
        self.counts[origin] = self.counts.get(origin, 0) + 1


class Traffic:
    """Two tallies, so that a flood of refusals cannot crowd out what was allowed."""

    def __init__(self) -> None:
        self.allowed, self.refused = Tally(), Tally()

    def add(self, decision: Decision) -> None:
        # Results are shown to models, and a resolved address may be internal.
        tally = self.allowed if decision.allowed else self.refused
        tally.add(decision._replace(address=None))
