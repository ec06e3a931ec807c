"""Build the wheel from a clean copy, and check that it holds every source file."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLED_AS = {"dataflow": "dataflow", "actors": "dataflow/actors", "kernels": "dataflow/kernels"}


def source_files() -> set[str]:
    return {
        f"{package}/{path.relative_to(ROOT / folder).as_posix()}"
        for folder, package in INSTALLED_AS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def wheel_files() -> set[str]:
    with tempfile.TemporaryDirectory() as scratch:
        # A stale build/ folder in the checkout could supply a file that the configuration misses.
        copy = Path(scratch, "source")
        ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT, copy, symlinks=True, ignore=ignored)
        command = [sys.executable, "-m", "build", "--wheel", "--outdir", scratch, str(copy)]
        built = subprocess.run(command, capture_output=True, text=True)
        if built.returncode:
            sys.exit(built.stdout + built.stderr)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            return {name for name in wheel.namelist() if ".dist-info/" not in name}


def main() -> None:
    source, wheel = source_files(), wheel_files()
    if source != wheel:
        sys.exit(
            f"the wheel lacks {sorted(source - wheel)} and adds {sorted(wheel - source)}; "
            "correct [tool.setuptools] in pyproject.toml"
        )
    print(f"The wheel holds all {len(source)} source files.")


if __name__ == "__main__":
    main()
