"""`nox` runs the linters and the tests. The other sessions are asked for by name."""

import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]
BENCHMARKS = [
    "defences",
    "peers", "adapters", "aiohttp_session", "wide", "proxy", "reader", "sandbox", "service", "exec",
]  # fmt: skip


def install(session, *groups):
    session.install("-e", ".[all]", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session):
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session):
    install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session(python=PYTHONS)
def pythons(session):
    """The tests on each supported Python."""
    tests(session)


@nox.session(python=PYTHONS[0])
def lowest(session):
    """The tests on the lowest versions that pyproject.toml allows."""
    project = PROJECT["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    floors = [each.replace(">=", "==") for each in project["dependencies"] + extras if ">=" in each]
    # mcp needs a newer pydantic than safefetch.pydantic does, so that floor is tried afterwards.
    floors.remove(pydantic := next(each for each in floors if each.startswith("pydantic")))
    session.install("-e", ".", *floors, *nox.project.dependency_groups(PROJECT, "test"))
    session.run("pytest", *session.posargs)
    session.install(pydantic)
    session.run("pytest", "tests/adapters/test_forms.py", "-k", "not fastapi")


@nox.session
def coverage(session):
    """Branch coverage of the package, subprocesses included."""
    install(session, "test")
    session.install("coverage>=7.10")
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", "pytest", *session.posargs)
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report")


@nox.session
@nox.parametrize("extra", ["", *PROJECT["project"]["optional-dependencies"]])
def wheel(session, extra):
    """The built wheel, installed and used with no extra and with each alone."""
    script = Path("tests/installed.py").resolve()
    with tempfile.TemporaryDirectory() as folder:
        session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ".")
        (built,) = Path(folder).glob("*.whl")
        session.install(f"{built}[{extra}]" if extra else str(built))
        session.run("python", "-I", str(script), extra)


@nox.session
def libraries(session):
    """The recipes for heavy libraries. Needs chromium and pango."""
    install(session, "test", "libraries")
    session.run("pytest", "tests/libraries", *session.posargs)


@nox.session
def docs(session):
    """Build the manual and the API reference into site/. A broken link fails it."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict")


@nox.session
def wine(session):
    """The core's tests on Windows' Python. Needs wine, micromamba and binutils."""
    session.install("uv")
    folder = session.cache_dir / "windows"
    session.run("bash", "scripts/test_under_wine.sh", str(folder), *session.posargs, external=True)


@nox.session
def bench(session):
    """Needs nginx, squid and python3-doc. Name benchmarks to run only those."""
    install(session, "bench")
    for name in session.posargs or BENCHMARKS:
        session.run("python", "-m", f"benchmarks.{name}")


@nox.session(python=PYTHONS[0])
def fuzz(session):
    """Fuzz each parser with atheris. The argument is the seconds for each."""
    install(session)
    session.install("atheris")
    session.run("python", "-m", "tests.fuzz", *session.posargs)


@nox.session
def mutate(session):
    """Mutation-test safefetch/rules."""
    install(session, "test")
    session.install("mutmut>=3.10")
    session.run("mutmut", "run", *session.posargs)
    session.run("mutmut", "results")


@nox.session
def soak(session):
    """200,000 mixed fetches through the library and through the proxy."""
    install(session, "test")
    session.run("python", "-m", "tests.soak", *session.posargs)
