"""A new user's first plot through the service, beside bare Python: `python -m benchmarks.service`.

It needs pandas and matplotlib with their bytecode (`python -m compileall`, if uv installed them).
Rows are interleaved, and each first plot begins only once the service has nothing else to do.
"""

import asyncio
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.server.support import PNG, PRELOAD, Conversation, Service, mcp_client

ROUNDS = 11
WARM = 2
CSV = "month,region,units\n" + "".join(
    f"{row % 12 + 1},r{row % 7},{row * 37 % 101}\n" for row in range(5000)
)
PLOT = """
import pandas as pd, matplotlib.pyplot as plt
pd.read_csv("sales.csv").groupby("region").units.sum().plot.bar(title="Units")
"""
BARE = "First plot, bare Python"
samples = defaultdict(list)


@contextlib.contextmanager
def timed(label):
    started = time.perf_counter()
    yield
    samples[label].append((time.perf_counter() - started) * 1000)


def bare_plot(folder):
    code = PLOT + "import sys; plt.savefig(sys.stdout.buffer, format='png')"
    before = os.times()
    with timed(BARE):
        (folder / "sales.csv").write_text(CSV)
        env = {"MPLBACKEND": "agg", "MPLCONFIGDIR": str(folder), "OPENBLAS_NUM_THREADS": "1"}
        image = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=env)
    samples["CPU, bare Python"].append((sum(os.times()[2:4]) - sum(before[2:4])) * 1000)
    assert image.startswith(PNG)


def remote_plot(service, label, **options):
    service.wait_for("sandboxes_warm", WARM)
    with timed(f"First plot, RemoteSandbox, {label}"):
        box = service.sandbox(**options)
        box.write_file("sales.csv", CSV)
        result = box.run(PLOT + "plt.show()")
    samples[f"CPU of the cell, {label}"].append(result.cpu_seconds * 1000)
    box.close()
    assert result.images[0].startswith(PNG)


async def mcp_plot(service):
    service.wait_for("sandboxes_warm", WARM)
    async with mcp_client(service.url) as client:
        await client.list_tools()
        chat = Conversation(client)
        with timed("First plot, MCP client already connected"):
            await chat.run(PLOT + "plt.show()", files={"sales.csv": CSV})
    service.sandbox(id=chat.id).close()
    assert chat.result.content[1].mime_type == "image/png"


def small_calls(service):
    data = os.urandom(10_000_000)
    with service.sandbox() as box:
        service.wait_for("sandboxes_warm", WARM)
        for _ in range(500):
            with timed("Warm cell, `print(1)`"):
                assert box.run("print(1)").stdout == "1\n"
        for _ in range(ROUNDS):
            with timed("10,000 printed lines, streamed"):
                assert box.run("for i in range(10_000): print(i)", on_output=len).ok
            with timed("A 10 MB file in and out"):
                box.write_file("data", data)
                assert box.read_file("data") == data


def megabytes(pids):
    """The proportional set size, which counts a shared page once."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.search(r"Pss: +(\d+)", text)[1]) for text in texts) / 1024


def idle_memory(folder, label, *flags, count=10):
    service = Service(folder, f"--warm={count}", *flags).wait_until_listening()
    try:
        service.wait_for("sandboxes_warm", count)
        each, own = megabytes(service.descendants()) / count, megabytes([service.process.pid])
        print(
            f"Each of {count} idle sandboxes, {label}: {each:.0f} MiB. The service: {own:.0f} MiB"
        )
    finally:
        service.stop()


def main(folder):
    service = Service(folder, *PRELOAD, f"--warm={WARM}").wait_until_listening()
    try:
        bare_plot(folder)  # which builds its font cache
        samples.clear()
        for _ in range(ROUNDS):
            service.wait_for("sandboxes_warm", WARM)
            bare_plot(folder)
            remote_plot(service, "started sandbox")
            asyncio.run(mcp_plot(service))
            remote_plot(service, "none started", quotas={"wall_seconds": 59})
        small_calls(service)
    finally:
        service.stop()
    bare = statistics.median(samples[BARE])
    print("| | Median ms | Fastest ms | Times bare |\n| --- | ---: | ---: | ---: |")
    for label, times in sorted(samples.items()):
        median = statistics.median(times)
        ratio = f"{median / bare:.2f}" if label.startswith("First") else ""
        print(f"| {label} | {median:.1f} | {min(times):.1f} | {ratio} |")
    idle_memory(folder, "nothing preloaded")
    idle_memory(folder, "pandas and matplotlib preloaded", *PRELOAD)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
