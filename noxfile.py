"""`nox` runs what CI runs; `nox --list` shows the rest."""

import itertools
import shutil
from pathlib import Path

import nox

nox.options.sessions = [
    "quick",
    "slow",
    "coverage",
    "lint",
    "typing",
    "install",
    "docs",
]
nox.options.error_on_missing_interpreters = False

PYTHONS = ["3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]
ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")["project"]
EXTRAS = PROJECT["optional-dependencies"]


@nox.session
def quick(session):
    """Run the README's tests but for the databases', and record their coverage."""
    session.install("-e", ".[test]")
    session.run("coverage", "erase")
    run_measured(session, "not slow and not servers")


@nox.session
def slow(session):
    """Run the other tests, and record their coverage. It needs PostgreSQL and Redis."""
    session.install("-e", ".[test]")
    session.env["TRIO_ABANDON_REQUIRE_SERVERS"] = "1"
    run_measured(session, "slow or servers")


def run_measured(session, marks):
    session.run("coverage", "run", "-m", "pytest", "-m", marks, *session.posargs)


@nox.session
def coverage(session):
    """Enforce the branch coverage set in pyproject.toml, after `quick` and `slow`."""
    session.install("-e", ".", "coverage>=7.13")
    session.run("coverage", "combine", "--quiet")
    session.run("coverage", "report")


@nox.session(python=PYTHONS)
def tests(session):
    """Run every test on each supported Python that is installed."""
    _, *needs = EXTRAS["test"]
    if session.python.endswith("t"):  # psycopg has no such wheel, and uses libpq then
        needs = [need.removesuffix("[binary]") for need in needs]
    session.install("-e", ".[gateway,httpx,httpx2,redis]", *needs)
    session.run("python", "-m", "pytest", "-m", "", *session.posargs)


@nox.session
def oldest(session):
    """Run every test on the lowest versions that users may install."""
    needs = itertools.chain(PROJECT["dependencies"], *{**EXTRAS, "test": []}.values())
    lowest = [need.split(",")[0].replace(">=", "==") for need in needs if ">=" in need]
    # The lowest httpcore and httpx2 ask for different versions of h11.
    httpcore = lowest.pop([pin.startswith("httpcore") for pin in lowest].index(True))
    session.install("-e", ".[test]", *lowest)
    session.install("--no-deps", httpcore)
    session.run("python", "-m", "pytest", "-m", "", *session.posargs)


@nox.session
def windows(session):
    """Run every test on Windows CPython under Wine. It needs wine and micromamba."""
    session.install("uv")
    folder = session.create_tmp()
    session.run("python", "-m", "tests.wine", folder, "-m", "", *session.posargs)


@nox.session
def lint(session):
    """Run ruff on all code, and strict mypy on the source."""
    session.install("-e", ".[httpx,httpx2,redis]", "ruff", "mypy", "pytest")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    for platform in ["linux", "darwin", "win32"]:
        session.run("mypy", "--platform", platform)


@nox.session
def typing(session):
    """Check the types that users see: with mypy, pyright and trio-typing."""
    session.install(".[httpx,httpx2,redis]", "mypy", "pyright[nodejs]", "pytest")
    outside = Path(session.create_tmp()).resolve()
    usage = shutil.copy(ROOT / "tests/typing/usage.py", outside)
    with session.chdir(outside):  # so that they see the installed copy
        session.run("pyright", "--verifytypes", "trio_abandon", "--ignoreexternal")
        session.run("mypy", "--strict", "--config-file=", usage)
        # Its stubs shadow Trio's own types. Its mypy plugin crashes, so it stays off.
        session.install("trio-typing")
        session.run("mypy", "--strict", "--config-file=", usage)


@nox.session
def install(session):
    """Install the wheel, the sdist and the git URL, and run the example on each."""
    outside = Path(session.create_tmp()).resolve()
    shutil.rmtree(outside / "dist", ignore_errors=True)
    session.install("build")
    session.run("python", "-m", "build", "--outdir", str(outside / "dist"), silent=True)
    program = shutil.copy(ROOT / "docs/examples/gateway.py", outside)
    [wheel], [sdist] = (outside.glob(f"dist/*{end}") for end in [".whl", ".tar.gz"])
    with session.chdir(outside):
        for url in [wheel.as_uri(), sdist.as_uri(), f"git+{ROOT.as_uri()}"]:
            session.install("--force-reinstall", f"trio_abandon[gateway,redis] @ {url}")
            session.run("python", "-I", "-W", "error", program, silent=True)
            # The import reads a Lua script, which must have been packaged.
            session.run("python", "-I", "-c", "import trio_abandon.redis")


@nox.session
def docs(session):
    """Build the manual into build/html, with warnings as errors."""
    session.install("-e", ".[httpx,httpx2,redis]", "sphinx", "myst-parser", "furo")
    session.run("sphinx-build", "-q", "-W", "-E", "docs", "build/html")


@nox.session
def bench(session):
    """Measure against bare Trio and other libraries: `nox -s bench -- scopes`."""
    session.install("-e", ".[test]", "aiometer", "aioresult", "limits", "matplotlib")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session(python="3.11")  # some of the old releases run on no later one
def corpus(session):
    """Sweep other libraries' releases, before and after each mended a real bug."""
    session.install("-e", ".", "uv")
    session.run("python", "-m", "tests.corpus", *session.posargs)


@nox.session
def soak(session):
    """Run a million operations under random faults: `nox -s soak -- --seed 7`."""
    session.install("-e", ".[test]")
    session.run("python", "-W", "error", "-m", "tests.soak", *session.posargs)
