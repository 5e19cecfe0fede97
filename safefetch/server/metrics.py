"""The service's counters, in Prometheus's text format. No label holds anything a user chose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

_HELP = {
    "sandboxes": "Sandboxes in use now.",
    "sandboxes_max": "The most that may be in use.",
    "sandboxes_warm": "Started sandboxes that wait for a user.",
    "sandboxes_opened_total": "Sandboxes given to users, by whether they were already started.",
    "sandboxes_closed_total": "Sandboxes that users had, by why they ended.",
    "start_failures_total": "Sandboxes that could not be started.",
    "cells_running": "Cells running now.",
    "cells_total": "Cells, by outcome: ok, error, interrupted, or the quota that stopped them.",
    "cell_cpu_seconds_total": "CPU time that cells used.",
    "cell_wall_seconds_total": "Time that cells took.",
    "failures_total": "Error answers, by code.",
    "forwarded_total": "Requests passed to the replica that holds their sandbox or session.",
    "log_lines_dropped_total": "Log lines lost because standard output did not take them.",
}


class Metrics:
    """Changed only on the event loop."""

    def __init__(self) -> None:
        self._series: dict[str, dict[str, float]] = {name: defaultdict(int) for name in _HELP}

    def add(self, name: str, amount: float = 1, **labels: str) -> None:
        pairs = ",".join(f'{label}="{value}"' for label, value in labels.items())
        self._series[name][f"{{{pairs}}}" if pairs else ""] += amount

    def render(self, readings: Mapping[str, float]) -> str:
        """Every series. `readings` are the values that are looked up rather than added to."""
        lines = []
        for suffix, summary in _HELP.items():
            name = f"safefetch_service_{suffix}"
            kind = "counter" if name.endswith("_total") else "gauge"
            series = {"": readings[suffix]} if suffix in readings else self._series[suffix]
            lines += [f"# HELP {name} {summary}", f"# TYPE {name} {kind}"]
            lines += [f"{name}{labels} {value}" for labels, value in (series or {"": 0}).items()]
        return "\n".join(lines) + "\n"
