"""Run the demo, the tests, the checks, the manual or the benchmarks, with only Python installed.

The first use makes a virtual environment in this directory. Further arguments are passed on.
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# Each task's environment, the extras that it needs, and its commands.
TASKS = {
    "demo": (".venv", "", ["upweight demo"]),
    "test": (".venv", "dev", ["pytest -q -n auto --dist worksteal"]),
    "check": (
        ".venv",
        "dev",
        ["ruff check", "ruff format --check", "mypy", "lint-imports", "mkdocs build --strict"],
    ),
    "docs": (".venv", "dev", ["mkdocs serve"]),
    "pretrained": (
        ".venv-pretrained",
        "pretrained,test",
        ["pytest -q -p no:cacheprovider tests/forecast/test_checkpoints.py"],
    ),
    "benchmark": (".venv-peers", "dev,peers,pretrained", ["python -m benchmarks"]),
}


def prepare_environment(directory_name: str, extras: str) -> Path:
    """Return the environment's scripts directory, reinstalling if pyproject.toml changed."""
    environment_directory = ROOT / directory_name
    scripts_directory = environment_directory / ("Scripts" if os.name == "nt" else "bin")
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    marker = environment_directory / f"installed-{extras}-{digest}"
    if not marker.exists():
        print(f"Installing upweight in {directory_name} ...", file=sys.stderr, flush=True)
        if not scripts_directory.exists():
            venv.create(environment_directory, with_pip=True)
        project = f".[{extras}]" if extras else "."
        pip = [scripts_directory / "python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
        subprocess.run(
            [*pip, "install", "--no-compile", "--editable", project], cwd=ROOT, check=True
        )
        marker.touch()
    return scripts_directory


def prepare_external_peers() -> None:
    """Install the benchmarks' peers that need Python 3.14 in an environment of their own."""
    directory = ROOT / ".venv-peers-3.14"
    if not (marker := directory / "installed").exists():
        subprocess.run(["python3.14", "-m", "venv", directory], cwd=ROOT.parent, check=True)
        pip = [directory / "bin" / "python", "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, "--group", "external-peers"], cwd=ROOT, check=True)
        marker.touch()


def main(task: str = "", *arguments: str) -> int:
    if task not in TASKS:
        sys.exit(f"usage: python run.py {{{','.join(TASKS)}}} [arguments]")
    if sys.version_info < (3, 15):  # noqa: UP036
        sys.exit("upweight needs Python 3.15 or later.")
    directory_name, extras, commands = TASKS[task]
    scripts_directory = prepare_environment(directory_name, extras)
    if task == "benchmark":
        prepare_external_peers()
    if task == "test":  # otherwise each test process would compile the same kernels
        subprocess.run([scripts_directory / "upweight", "compile"], check=True)
    # Test processes already fill the cores, so their libraries need no threads of their own.
    thread_limits = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if task == "test" else {}
    environment = thread_limits | dict(os.environ)
    return max(
        abs(
            subprocess.run(
                [scripts_directory / program, *options, *arguments], cwd=ROOT, env=environment
            ).returncode
        )
        for program, *options in map(str.split, commands)
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
