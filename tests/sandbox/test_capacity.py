"""What libraries see of the machine, and that the default quotas fit the common ones."""

import os

import pytest

from safefetch.sandbox import Quotas, capacity
from tests.sandbox.cell_table import needs, value


@pytest.mark.parametrize(
    ("host", "quotas", "cores"),
    [
        (192, {}, 2),
        (1, {}, 1),
        (192, {"processes": 1}, 1),
        (192, {"processes": 1000}, 2),
        (192, {"processes": 256, "memory_bytes": 16 << 30}, 8),
    ],
)
def test_cores_fit_the_quotas(monkeypatch, host, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(host)))
    assert len(set(capacity.choose_cores(Quotas(**quotas)))) == cores


def test_every_way_to_ask_gives_the_same_machine(start):
    box = start(processes=16, memory_bytes=300 << 20)
    code = (
        "import os\nos.cpu_count(), len(os.sched_getaffinity(0)), open('/proc/meminfo').readline()"
    )
    assert value(box, code) == "(1, 1, 'MemTotal: 307200 kB\\n')"


@needs("polars")
def test_polars_starts_threads_for_the_cores_that_fit(start):
    assert value(start(processes=16), "import polars\npolars.thread_pool_size()") == "1"


@needs("duckdb")
def test_duckdb_runs_out_of_memory_without_losing_the_state(start):
    box = start(memory_bytes=256 << 20, disk_bytes=16 << 20)
    query = "create table t as select md5(i::text) from range(10000000) r(i)"
    result = box.run(f"import duckdb\nduckdb.sql({query!r})")
    assert result.error.startswith("OutOfMemoryException") and not result.state_lost


@needs("pandas", "matplotlib", "sklearn", "polars", "duckdb")
def test_the_default_quotas_fit_an_analysis(start):
    box = start(cpu_seconds=100, wall_seconds=100)  # for a busy machine
    code = """
        import duckdb, matplotlib.pyplot as plt, pandas, polars
        from sklearn import datasets, ensemble, model_selection
        iris = datasets.load_iris(as_frame=True)
        iris.frame.to_csv('iris.csv')
        forest = ensemble.RandomForestClassifier(10, n_jobs=-1, random_state=0)
        scores = model_selection.cross_val_score(forest, iris.data, iris.target, cv=2, n_jobs=-1)
        groups = polars.scan_csv('iris.csv').group_by('target').len().collect(engine='streaming')
        plt.plot(scores)
        rows = duckdb.sql("select count(*) from 'iris.csv'").fetchall()
        bool(min(scores) > 0.8), len(groups), rows
    """
    assert value(box, code) == "(True, 3, [(150,)])"
