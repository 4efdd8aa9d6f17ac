"""`nox -l` lists the sessions."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True

ROOT = Path(__file__).parent
PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
# Pinned here, so that results can be compared. The package itself admits a range.
TORCH = "torch==2.13.0"
# A file's tests stay together, since some share ranks that are slow to start.
IN_PARALLEL = ("-q", "-n", "auto", "--maxprocesses", "8", "--dist", "loadfile")
CONDA = "micromamba|mamba|conda"
# The tests start many interpreters, which must not each compile what they import.
TEST_ENV = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def install(session, *groups, torch=(TORCH,), options=()):
    session.install(*options, *torch, "-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def tests(session):
    """Run mypy --strict and every test that needs no network. COVERAGE=1 checks coverage too."""
    # Most modules of these libraries are never imported, and compiling them all takes a minute.
    install(session, "tests", options=["--no-compile"])
    if not session.posargs:  # mypy needs the same libraries, which take minutes to install.
        session.run("mypy")
    if session.posargs or not os.environ.get("COVERAGE"):
        session.run("pytest", *(session.posargs or IN_PARALLEL), env=TEST_ENV)
        return
    session.run("coverage", "erase")
    session.run("coverage", "run", "-m", "pytest", *IN_PARALLEL, env=TEST_ENV)
    session.run("coverage", "combine", "-q")
    session.run("coverage", "report")


@nox.session
def lint(session):
    """Run ruff on all code."""
    session.install(*nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(venv_backend=CONDA, python="3.13")
def typing(session):
    """Run pyright on the typed usage. It reads the libraries that `nox -s tests` has installed."""
    python = Path(session.virtualenv.location).with_name("tests") / "bin" / "python"
    if not python.exists():
        session.error("pyright needs the environment of the tests. Run `nox -s tests` first.")
    # The package holds pyright's own code. Without a bound, it could get a node too old to run it.
    session.conda_install("pyright=1.1.408", "nodejs>=20", channel="conda-forge")
    offline = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Else it asks PyPI for a newer release.
    session.run("pyright", "--pythonpath", str(python), "tests/project/typed_usage.py", env=offline)


@nox.session
def demo(session):
    """Train a small character model."""
    install(session)
    session.install("numpy")  # Without it, importing torch warns.
    session.run("python", "docs/examples/char_model.py")


@nox.session
def bench(session):
    """Measure against peers. `-- --publish` rewrites the figures in the manual."""
    install(session, "bench")
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def docs(session):
    """Build the manual into build/html. The tests run its examples."""
    install(session, "docs")
    session.run("sphinx-build", "-q", "-W", "-E", "-b", "html", "docs", "build/html")


@nox.session(reuse_venv=False)
def package(session):
    """Install the wheel, the sdist and the git URL in turn, and run the README's example."""
    folder = Path(session.create_tmp()).resolve()
    shutil.rmtree(folder / "dist", ignore_errors=True)
    session.install("build")
    session.run("python", "-m", "build", "--outdir", str(folder / "dist"), silent=True)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    sources = [*map(str, sorted((folder / "dist").iterdir())), f"git+{ROOT.resolve().as_uri()}"]
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run("python", "-m", "venv", "env")
        python = str(Path(outside, "env", "Scripts" if os.name == "nt" else "bin", "python"))
        pip = (python, "-m", "pip", "--quiet")
        for source in sources:
            session.run(*pip, "install", TORCH, source, external=True, silent=True)
            session.run(python, "-I", "-c", example, external=True)
            session.run(*pip, "uninstall", "--yes", "transferable", external=True)


@nox.session(venv_backend=CONDA)
@nox.parametrize("python,torch", [("3.11", "2.6"), ("3.13", "2.14")], ids=["oldest", "between"])
def compatibility(session, torch):
    """Run the core tests on older releases of torch, as conda-forge builds them for the CPU."""
    session.conda_install(f"pytorch={torch}.*=cpu*", channel="conda-forge")
    install(session, "core-tests", torch=())
    session.run("python", "-m", "pytest", *IN_PARALLEL, "tests/core", env=TEST_ENV)


@nox.session(venv_backend=CONDA, python="3.14")
def newest(session):
    """Run the core tests and those of DDP and FSDP on Python 3.14, with the newest torch."""
    # uv, since it is quick with torch's CUDA build, and resolves without pip's local constraints.
    session.install("uv")
    group = nox.project.dependency_groups(PROJECT, "newest")
    python = str(Path(session.bin, "python"))
    session.run("uv", "pip", "install", "-q", "--upgrade", "--python", python, "-e", ".", *group)
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    tests = ("tests/frameworks/test_wrappers.py", "tests/core")
    session.run("python", "-m", "pytest", *IN_PARALLEL, *tests, env=TEST_ENV)


@nox.session(venv_backend=CONDA, python="3.11")
def xla(session):
    """Run the device tests on torch_xla, whose device needs no accelerator."""
    session.conda_install("pytorch=2.9.*=cpu*", channel="conda-forge")
    session.install("--no-deps", "torch-xla==2.9.0")
    install(session, "xla", torch=["torch==2.9.*"])
    settings = {
        "TRANSFERABLE_DEVICE": "xla",
        "PJRT_DEVICE": "CPU",
        "LD_LIBRARY_PATH": str(Path(session.virtualenv.location, "lib")),  # For libpython.
    }
    session.run("python", "-m", "pytest", "-q", "-rs", "tests/devices", env=settings)


@nox.session(venv_backend=CONDA, python="3.11")
def vision(session):
    """Run the tests that need torchvision, with the newest releases of the census's libraries."""
    # conda-forge's CPU builds are made for each other, so pip must not replace one of them.
    session.conda_install("pytorch=2.13.*=cpu*", "torchvision=0.28.*=cpu*", channel="conda-forge")
    held = Path(session.create_tmp(), "constraints.txt")
    held.write_text("torch==2.13.*\ntorchvision==0.28.*\n")
    group = nox.project.dependency_groups(PROJECT, "vision")
    session.install("--upgrade", "--constraint", str(held), "-e", ".", *group)
    # Named one by one, since pytest's settings ignore their folder.
    files = sorted(map(str, Path("tests/vision").glob("test_*.py")))
    session.run("python", "-m", "pytest", "-q", *files, env={"HF_HUB_OFFLINE": "1"})
