"""What a sandbox costs beside a bare interpreter: `python -m benchmarks.sandbox`."""

import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from time import perf_counter

from safefetch import Policy
from safefetch.sandbox import Quotas, Sandbox

ROUNDS = 30
BARE = "Bare `python -c 'print(1)'`"
samples = defaultdict(list)


@contextmanager
def timed(label):
    started = perf_counter()
    yield
    samples[label].append((perf_counter() - started) * 1000)


def cold_starts():
    """Interleaved, so that a change in the machine's load falls on each row alike."""
    for _ in range(ROUNDS):
        with timed(BARE):
            subprocess.run([sys.executable, "-c", "print(1)"], capture_output=True, env={})
        for label, policy in (("no network", None), ("with egress", Policy(allow_hosts=["*"]))):
            with timed(f"Cold start to the result of `print(1)`, {label}"):
                box = Sandbox(policy)
                result = box.run("print(1)")
            with timed(f"Close, {label}"):
                box.close()
            assert result.stdout == "1\n"


def warm_cells():
    data = bytes(10_000_000)
    with Sandbox(quotas=Quotas(output_bytes=len(data))) as box:
        for label, code, rounds in (
            ("Warm cell, `print(1)`", "print(1)", 1000),
            ("Warm cell, 10 MB of output", f"print('x' * {len(data)}, end='')", ROUNDS),
            ("Cell that ends its interpreter, with the restart", "import os; os._exit(0)", ROUNDS),
        ):
            for _ in range(rounds):
                with timed(label):
                    assert box.run(code).ok
        for _ in range(ROUNDS):
            with timed("A 10 MB file in and out"):
                box.write_file("data", data)
                box.read_file("data")


def main():
    cold_starts()
    warm_cells()
    bare = statistics.median(samples[BARE])
    print("| | Median ms | 95th percentile ms | Times bare |\n| --- | ---: | ---: | ---: |")
    for label, times in samples.items():
        median, tail = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        ratio = f"{median / bare:.1f}" if label.startswith("Cold") else ""
        print(f"| {label} | {median:.2f} | {tail:.2f} | {ratio} |")


if __name__ == "__main__":
    main()
