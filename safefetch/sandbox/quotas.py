"""What a sandbox may use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

QuotaName = Literal[
    "cpu_seconds",
    "memory_bytes",
    "processes",
    "open_files",
    "disk_bytes",
    "wall_seconds",
    "output_bytes",
    "image_bytes",
]

# Below these the interpreter cannot start. The kernel reads a disk size of 0 as "no limit",
# and wraps or refuses larger values.
_RANGES: dict[QuotaName, tuple[float, float]] = {
    "cpu_seconds": (0.001, 10**9),
    "memory_bytes": (16 << 20, 1 << 60),
    "processes": (1, 4_000_000),
    "open_files": (16, 1 << 30),
    "disk_bytes": (4096, 1 << 60),
    "wall_seconds": (0.001, 10**9),
    "output_bytes": (0, 1 << 60),
    "image_bytes": (0, 1 << 60),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Quotas:
    """Hard limits on all of a sandbox's processes together. None can be lifted, only raised.

    Attributes:
        cpu_seconds: For each cell. Past it the cell is killed.
        memory_bytes: Files count too. Past it the cell is killed.
        processes: Threads count too. Past it, starting one fails.
        open_files: For each process. Past it, opening one fails.
        disk_bytes: All files together. Past it, writing fails.
        wall_seconds: For each cell. Past it the cell is interrupted, and a second later killed.
        output_bytes: For each cell's two streams and value together. Past it the middle is cut.
        image_bytes: For each cell's images together. An image that does not fit is left out.

    Raises:
        ValueError: A limit is not a number, or is too small or large to work.
    """

    cpu_seconds: float = 30
    memory_bytes: int = 1 << 30
    processes: int = 64
    open_files: int = 256
    disk_bytes: int = 256 << 20
    wall_seconds: float = 60
    output_bytes: int = 1 << 20
    image_bytes: int = 8 << 20

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            fractional = name.endswith("_seconds")
            numeric = isinstance(value, (int, float) if fractional else int)
            if not numeric or isinstance(value, bool) or not least <= value <= most:
                kind = "a number" if fractional else "a whole number"
                raise ValueError(f"{name} must be {kind} from {least:,} to {most:,}, not {value!r}")
