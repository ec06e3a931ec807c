"""Install the package as a stranger would, into clean environments outside the checkout.

One gets a built wheel and the lowest versions that pyproject.toml allows. The other installs from a
git URL, with the newest versions and no extras.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLED_AS = {"dataflow": "dataflow", "actors": "dataflow/actors", "kernels": "dataflow/kernels"}
LOWEST_EXTRAS = ("serve", "plot")
LOWEST_TESTS = (
    "tests/test_streams.py",
    "tests/native/test_kernel.py",
    "tests/ops/test_table.py",
    "tests/services/test_supervision.py",
    "tests/services/test_python_nodes.py",
    "tests/recording/test_files.py::test_a_recording_of_version_1_replays",
    "tests/cli/test_run.py",
    "tests/server/test_websocket.py",
)
TEST_TOOLS = ("pytest", "pytest-trio", "pytest-timeout", "onnxruntime", "pydantic", "scipy")
CLIENTS = ("httpx", "websockets", "tritonclient[http]")

HELP_IS_LIGHT = """
import sys, dataflow.cli
dataflow.cli.main(["--help"])
assert not {"llvmlite", "onnx", "ray"} & set(sys.modules), "--help imports too much"
"""


def run(*command: object, folder: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def clean_copy(scratch: Path) -> Path:
    """A stale build/ folder in the checkout could supply a file that the configuration misses."""
    copy = scratch / "source"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
    run("git", "init", "-q", folder=copy)
    run("git", "add", ".", folder=copy)
    identity = ("-c", "user.name=check", "-c", "user.email=check@localhost")
    run("git", *identity, "commit", "-qm", "Copy", "--no-gpg-sign", "--no-verify", folder=copy)
    return copy


def check_contents(wheel: Path) -> None:
    source = {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in INSTALLED_AS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    if source != packed or "dataflow/py.typed" not in packed:
        sys.exit(
            f"the wheel lacks {sorted(source - packed)} and adds {sorted(packed - source)}; "
            "correct [tool.setuptools] in pyproject.toml"
        )
    print(f"The wheel holds all {len(source)} source files.")


def lowest_versions() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (each for extra in LOWEST_EXTRAS for each in project["optional-dependencies"][extra])
    return [re.sub(">=([^,]*).*", r"==\1", each) for each in (*project["dependencies"], *extras)]


def new_environment(folder: Path) -> Path:
    folder.mkdir()
    run(sys.executable, "-m", "venv", "env", folder=folder)
    return folder / "env" / "bin" / "python"


def try_out(python: Path, *requirements: object) -> None:
    """Run Silero from a folder that has modules named like the package's own top folders."""
    folder = python.parents[2]
    run(python, "-m", "pip", "install", "-q", "--no-compile", *requirements, folder=folder)
    run(python, "-m", "pip", "install", "-q", "--no-deps", "silero-vad==6.3", folder=folder)
    for name in ("actors", "kernels"):
        (folder / f"{name}.py").write_text(f"raise ImportError('this is the user\\'s {name}')\n")
    for name in ("speech_segments.py", "speech.wav"):
        shutil.copy(ROOT / "examples" / name, folder)
    if run(python, "speech_segments.py", folder=folder).count(" s to ") != 3:
        sys.exit(f"Silero did not find the clip's three segments in {folder.name}")
    run(python, "-c", HELP_IS_LIGHT, folder=folder)
    run(python.with_name("dataflow"), "--version", folder=folder)


def from_wheel(scratch: Path, copy: Path) -> None:
    python = new_environment(scratch / "lowest")
    run(python, "-m", "pip", "wheel", "-q", "--no-deps", copy, folder=scratch)
    (wheel,) = scratch.glob("*.whl")
    check_contents(wheel)
    try_out(python, wheel, *lowest_versions(), *TEST_TOOLS, *CLIENTS)
    suite = scratch / "suite"
    for name in ("tests", "examples"):
        shutil.copytree(copy / name, suite / name)
    shutil.copy(copy / "pyproject.toml", suite)
    lenient = ("-W", "ignore::DeprecationWarning")  # old releases use what new ones deprecate
    run(python, "-m", "pytest", "-q", "-x", *lenient, *LOWEST_TESTS, folder=suite)
    print("From a wheel, with the lowest versions: Silero runs, and so do the core tests.")


def from_git(scratch: Path, copy: Path) -> None:
    try_out(new_environment(scratch / "newest"), f"git+{copy.as_uri()}")
    print("From a git URL, with the newest versions: Silero runs.")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        scratch = Path(name)
        copy = clean_copy(scratch)
        for future in [pool.submit(check, scratch, copy) for check in (from_wheel, from_git)]:
            future.result()


if __name__ == "__main__":
    main()
