"""How large a machine the code in a sandbox takes itself to be on.

Libraries size their thread pools and buffers by the machine. Shown a large host, polars starts more
threads than the process quota allows, and DuckDB plans for memory that it will be killed for
using. So the places where they look describe a machine that fits the quotas. Nothing here enforces
one.
"""

from __future__ import annotations

import os
import random

from safefetch.sandbox.quotas import Quotas

# polars, DuckDB and joblib, used together, keep about twenty threads and processes for each core.
_PROCESSES_PER_CORE = 32
# A pool has a worker for each core, and each imports its own scikit-learn and pandas.
_MEMORY_PER_CORE = 512 << 20
_CPU_PERIOD = 100_000


def choose_cores(quotas: Quotas) -> list[int]:
    """The cores that a sandbox runs on. They are drawn at random to spread sandboxes out."""
    ours = list(os.sched_getaffinity(0))
    fitting = min(quotas.processes // _PROCESSES_PER_CORE, quotas.memory_bytes // _MEMORY_PER_CORE)
    return random.SystemRandom().sample(ours, max(1, min(fitting, len(ours))))


def variables() -> dict[str, str]:
    # Idle numeric threads spin, which would spend the CPU quota.
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def files(quotas: Quotas, cores: int) -> dict[str, str]:
    """Made-up files in which libraries read the size of a machine or of a container."""
    # An engine plans as if it were alone, but the interpreter and all files share its memory.
    memory = quotas.memory_bytes // 2
    kilobytes = {
        "MemTotal": quotas.memory_bytes >> 10,
        **dict.fromkeys(("MemFree", "MemAvailable"), memory >> 10),
        **dict.fromkeys(("Buffers", "Cached", "Active", "Inactive", "Shmem"), 0),
        **dict.fromkeys(("SwapTotal", "SwapFree"), 0),
    }
    return {
        "/proc/meminfo": "".join(f"{name}: {size} kB\n" for name, size in kilobytes.items()),
        "/sys/devices/system/cpu/online": f"0-{cores - 1}\n",
        "/sys/fs/cgroup/cpu.max": f"{cores * _CPU_PERIOD} {_CPU_PERIOD}\n",
        "/sys/fs/cgroup/memory.max": f"{memory}\n",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes": f"{memory}\n",
    }
