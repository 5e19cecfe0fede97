"""What a sandbox costs beside a bare interpreter: `python -m benchmarks.sandbox`."""

import importlib.util
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter

from safefetch import Policy
from safefetch.sandbox import Quotas, Sandbox

ROUNDS = 30
BARE = "Bare `python -c 'print(1)'`"
PRELOAD = ["pandas", "matplotlib.pyplot"]
PLOT = """
import pandas, matplotlib.pyplot as plt
pandas.DataFrame({"sales": [3, 1, 4, 1, 5]}).plot()
"""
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
            ("Warm cell with a value, `6 * 7`", "6 * 7", 1000),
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


def first_plots():
    """The wait for a new user's first plot. A preloaded sandbox was started before they came."""
    bare = [sys.executable, "-c", PLOT + "plt.savefig('/dev/null', format='png')"]
    for _ in range(5):
        with timed("First plot, bare Python"):
            subprocess.run(bare, check=True)
        with timed("First plot, new sandbox"), Sandbox() as box:
            assert box.run(PLOT).images
        with Sandbox(preload=PRELOAD) as box, timed("First plot, sandbox started with `preload`"):
            assert box.run(PLOT).images


def descendants(pid):
    listed = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, text=True)
    for child in listed.stdout.split():
        yield child
        yield from descendants(child)


def proportional_megabytes():
    """Of this process and all beneath it. A shared page is divided among those that share it."""
    pids = [os.getpid(), *descendants(os.getpid())]
    texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return sum(int(text.split("Pss:")[1].split()[0]) for text in texts) / 1024


def idle_megabytes(count, **options):
    """What one more idle sandbox takes, with its watchdog and its share of this process."""
    with ExitStack() as stack:
        stack.enter_context(Sandbox(**options)).run("1")
        before = proportional_megabytes()
        for _ in range(count):
            stack.enter_context(Sandbox(**options)).run("1")
        return (proportional_megabytes() - before) / count


def main():
    can_plot = all(importlib.util.find_spec(name) for name in ("pandas", "matplotlib"))
    cold_starts()
    warm_cells()
    if can_plot:
        first_plots()
    bare = statistics.median(samples[BARE])
    print("| | Median ms | 95th percentile ms | Times bare |\n| --- | ---: | ---: | ---: |")
    for label, times in samples.items():
        median, tail = statistics.median(times), statistics.quantiles(times, n=20)[-1]
        ratio = f"{median / bare:.1f}" if label.startswith("Cold") else ""
        print(f"| {label} | {median:.2f} | {tail:.2f} | {ratio} |")

    print("\n| Idle sandbox | MiB each |\n| --- | ---: |")
    print(f"| No network | {idle_megabytes(20):.1f} |")
    print(f"| With egress | {idle_megabytes(20, policy=Policy(allow_hosts=['*'])):.1f} |")
    if can_plot:
        print(
            f"| With pandas and matplotlib preloaded | {idle_megabytes(4, preload=PRELOAD):.1f} |"
        )


if __name__ == "__main__":
    main()
