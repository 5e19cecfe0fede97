"""pip, against an index on loopback, and the choice of interpreter."""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile

import pytest

from safefetch.sandbox import Sandbox, SandboxError, SandboxUnavailable
from safefetch.sandbox.python_environment import find_environment
from tests.sandbox.cell_table import needs, value
from tests.support.origin import reply

BACKEND = """
import shutil
def build_wheel(folder, *_, **__):
    return shutil.copy('built-1-py3-none-any.whl', folder).rpartition('/')[2]
"""


def wheel(name, version, requires=""):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"__version__ = '{version}'\ndef main(): print('ran', __name__)",
        f"{info}/METADATA": metadata + (requires and f"Requires-Dist: {requires}\n"),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-command = {name}:main\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return data.getvalue()


def source_distribution():
    project = "[build-system]\nrequires=['plain']\nbuild-backend='backend'\nbackend-path=['.']"
    files = {
        "pyproject.toml": project.encode(),
        "backend.py": b"import plain" + BACKEND.encode(),
        "built-1-py3-none-any.whl": wheel("built", 1),
    }
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(f"built-1/{path}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return data.getvalue()


@pytest.fixture
def index(origins):
    origin = origins.start("index")
    for name, content in {
        "tool-1-py3-none-any.whl": wheel("tool", 1, requires="idna"),
        "plain-1-py3-none-any.whl": wheel("plain", 1),
        "idna-99-py3-none-any.whl": wheel("idna", 99),
        "built-1.tar.gz": source_distribution(),
    }.items():
        link = f"<a href='{origin.serve(reply(content), path=f'/{name}')}'>{name}</a>".encode()
        head = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: {len(link)}\r\n\r\n"
        origin.serve(head.encode() + link, path=f"/simple/{name.partition('-')[0]}/")
    return origin


@pytest.fixture
def with_index(start, origins, index):
    def with_index(allow_hosts=(index.name,), **options):
        env = {"PIP_INDEX_URL": f"{index.url}/simple", "PIP_TRUSTED_HOST": index.name}
        policy = origins.policy(allow_hosts=allow_hosts)
        return start(policy=policy, resolver=origins.resolve, env=env, **options)

    return with_index


@pytest.fixture
def bare_environment(tmp_path):
    """A virtual environment with no pip and one module."""
    venv.create(tmp_path, symlinks=True)
    (folder,) = tmp_path.glob("lib/*/site-packages")
    (folder / "only_here.py").write_text("answer = 42")
    return tmp_path


def test_pip_installs_into_one_sandbox_and_reuses_what_is_installed(with_index, start):
    box = with_index()
    result = box.run("%pip install tool>=1  # a comment\nimport tool\n!tool-command\ntool.__file__")
    assert result.value.startswith("'/tmp/sandbox.packages/"), result
    assert "already satisfied: idna" in result.stdout and result.stdout.endswith("ran tool\n")
    assert result.stderr == ""
    assert box.list_files() == []
    assert box.run("import os; os._exit(0)").state_lost
    assert value(box, "import tool, idna\nidna.__version__ != '99'") == "True"
    assert start().run("import tool").error.startswith("ModuleNotFoundError")


def test_a_newer_version_takes_the_place_of_a_read_only_one(with_index):
    box = with_index()
    assert value(box, "!pip install -q --user -U idna\nimport idna\nidna.__version__") == "'99'"
    assert box.run("!python -c 'import idna; idna.main()'").stdout == "ran idna\n"


def test_a_source_distribution_builds(with_index):
    assert value(with_index(), "pip install -q built\nimport built\nbuilt.__version__") == "'1'"


def test_an_index_that_the_policy_does_not_allow(with_index, index):
    result = with_index(allow_hosts=[]).run("%pip install --retries 0 tool\nprint('never')")
    assert result.error == "CommandFailed: pip ended with exit code 1"
    assert "never" not in result.stdout and index.name in result.for_model()
    assert index.connections == 0


def test_another_environment_with_no_pip_of_its_own(with_index, bare_environment):
    box = with_index(python=bare_environment)
    assert value(box, "import only_here, sys\nsys.prefix") == repr(str(bare_environment))
    assert box.run("import httpx").error.startswith("ModuleNotFoundError")
    code = """
        import shutil, subprocess
        shutil.rmtree('/tmp/sandbox.packages')
    """
    value(box, code)
    code = """
        subprocess.check_call([sys.executable, '-m', 'pip', 'install', '-q', 'plain'])
        import plain
        plain.__version__
    """
    assert value(box, code) == "'1'"


def test_the_stand_in_for_ipythons_display(start, bare_environment):
    box = start(python=bare_environment)
    box.write_file("a.png", png := b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1")
    code = """if 1:
        from IPython.display import HTML, Image, clear_output, display
        clear_output(wait=True)
        display(HTML('<b>a</b>'), Image(filename='a.png'), Image('a.png', width=3))
    """
    result = box.run(code)
    assert (result.stdout, result.images) == ("<b>a</b>\n", (png, png))


def other_pythons():
    """The system's, and any named in SAFEFETCH_TEST_PYTHONS, such as conda-forge's."""
    named = os.environ.get("SAFEFETCH_TEST_PYTHONS", "").split(os.pathsep)
    return list(filter(None, [shutil.which("python3", path="/usr/bin"), *named]))


@pytest.mark.parametrize("python", other_pythons())
def test_another_build_of_python(with_index, python):
    version = subprocess.check_output([python, "-c", "import sys; print(sys.version)"], text=True)
    box = with_index(python=python)
    code = """
        import asyncio, concurrent.futures, multiprocessing, sys
        def double(n): return 2 * n
        !true
        print(sys.version)
        with multiprocessing.Pool() as pool, concurrent.futures.ProcessPoolExecutor() as executor:
            doubled = pool.map(double, [1]) + list(executor.map(double, [2]))
        await asyncio.sleep(0, doubled)
    """
    result = box.run(code)
    assert (result.stdout, result.value) == (version, "[2, 4]"), result
    assert value(box, "%pip install -q plain\nimport plain\nplain.__version__") == "'1'"


def test_a_cell_can_still_choose_how_workers_start(box):
    code = "import multiprocessing as m\nm.set_start_method('spawn')\nm.get_start_method()"
    assert value(box, code) == "'spawn'"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "names no interpreter"),
        ("echo hello", "is not a Python interpreter"),
        ("echo 'bad option' >&2; exit 2", "bad option"),
        (f'{sys.executable} "$@" | sed "s/\\[3, [0-9]*/[3, 9/"', "too old"),
    ],
)
def test_a_python_that_cannot_be_used_is_named(tmp_path, script, message):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "python").chmod(0o755)
    with pytest.raises(SandboxUnavailable, match=message):
        find_environment(tmp_path / "python")


def test_preloading_is_no_cell(start):
    records = []
    box = start(preload=["this", "xml.dom"], on_audit=records.append, output_bytes=100)
    result = box.run("import sys\n'xml.dom' in sys.modules, [n for n in dir() if n[0] != '_']")
    assert (result.value, result.stdout) == ("(True, ['sys'])", "")
    assert [record.cell for record in records] == [1]


@needs("matplotlib", "pandas")
def test_preloading_spends_no_time_quota_and_leaves_no_plot(start):
    box = start(preload=["pandas", "matplotlib.pyplot"], cpu_seconds=0.1)
    result = box.run("import matplotlib.pyplot as plt, pandas\nplt.get_fignums()")
    assert (result.ok, result.value, result.images) == (True, "[]", ())


def test_a_module_that_cannot_be_preloaded(can_sandbox):
    box = Sandbox(preload=["absent"])
    with pytest.raises(SandboxError, match="No module named 'absent'"):
        box.start()
    assert not box.alive and not any(map(os.path.exists, box._jail.cgroup.directories))
    with pytest.raises(TypeError, match="must be a list"):
        Sandbox(preload="pandas")
    with pytest.raises(ValueError, match="names of modules"):
        Sandbox(preload=["pandas, numpy"])


def test_pip_with_no_network_says_so(start):
    box = start(env={"PIP_INDEX_URL": "http://127.0.0.1:9/simple"})
    result = box.run("%pip install absent")
    assert result.error.endswith("This sandbox has no network")
    assert result.stderr.count("Retrying") == 2
