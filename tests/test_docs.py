"""Every sample in the docs runs, in a folder with a model and a clip.

A page's Python samples run in order as one program, except that one whose first line is a file's
name is saved as that file. Its `sh` samples then run in order, with a server in the background.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.shared import CLIP, ROOT, packaged_silero

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(command, **options):
    with subprocess.Popen(
        ["sh", "-c", f"exec {command}"], stdout=subprocess.PIPE, **options
    ) as server:
        try:
            assert "127.0.0.1" in server.stdout.readline()
            yield
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if samples(p.read_text(), "(?:python|sh)")],
    ids=lambda page: page.name,
)
def test_the_samples_run(page, tmp_path):
    (tmp_path / "silero_vad.onnx").symlink_to(packaged_silero())
    (tmp_path / "speech.wav").symlink_to(CLIP)
    text = re.sub(r"(?<=--port )8000|(?<=127.0.0.1:)8000", str(free_port()), page.read_text())
    files = {"page.py": ""}
    for sample in samples(text, "python"):
        named = re.match(r"# (\w+\.py)\n", sample)
        files[named[1] if named else "page.py"] = ("" if named else files["page.py"]) + sample
    for name, source in files.items():
        (tmp_path / name).write_text(source)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    with contextlib.ExitStack() as servers:
        for command in ["python -W error page.py", *samples(text, "sh")]:
            if command.startswith("dataflow serve"):
                servers.enter_context(serving(command, **options))
            else:
                done = subprocess.run(["sh", "-ec", command], capture_output=True, **options)
                assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", page.read_text())  # `f[i](x)` is code, and no link
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
