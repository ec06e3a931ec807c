"""Every fenced block in the docs is run, or else is plainly not code.

| Language | What is done with it |
| --- | --- |
| `python` | A page's samples run in order, as one program. `make torch` runs PyTorch's. |
| `python`, `js` | One that starts with a comment of a file's name is saved, for others to use. |
| `sh` | They then run in order, in a folder with a model and a clip. A server stays running. |
| `text` | Output, or a synopsis, whose flags must exist. |
| `json` | It must parse. |

Commands that need a checkout, a registry or minutes are not run, but what they name must exist.
"""

import contextlib
import importlib
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from benchmarks.__main__ import ROWS
from tests.shared import CLIP, ROOT, packaged_silero

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MAKEFILE = (ROOT / "Makefile").read_text()

BLOCK = re.compile(r"^ *(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\1$", re.DOTALL | re.MULTILINE)
FILE_NAME = re.compile(r"(?:#|//) (\w+\.(?:py|m?js))\n")
NOT_RUN = re.compile(r"^(?:make |pip install |python -m (?:benchmarks|tests)\b).*", re.MULTILINE)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(text, *languages):
    return [body for _, language, body in BLOCK.findall(text) if language in languages]


def saved_files(text):
    named = ((FILE_NAME.match(body), body) for body in blocks(text, "python", "js"))
    return {name[1]: body for name, body in named if name}


def program(text):
    samples = (body for body in blocks(text, "python") if "import torch" not in body)
    return "".join(body for body in samples if not FILE_NAME.match(body))


def scripts(text):
    return [script for body in blocks(text, "sh") if (script := NOT_RUN.sub("", body).strip())]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def search_path():
    """Playwright's own Node.js is new enough to have a browser's WebSocket."""
    node = importlib.metadata.distribution("playwright").locate_file("playwright/driver")
    return os.pathsep.join([str(Path(sys.executable).parent), str(node), os.environ["PATH"]])


@contextlib.contextmanager
def serving(script, **options):
    command = ["bash", "-c", f"exec {script}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            assert "127.0.0.1" in server.stdout.readline()
            yield
        finally:
            server.terminate()
            server.communicate()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if program(text := page.read_text()) or scripts(text)],
    ids=lambda page: page.name,
)
def test_the_samples_run(page, tmp_path):
    for given in (packaged_silero(), CLIP):
        shutil.copy(given, tmp_path)
    text = re.sub(r"(?<=--port )8000|(?<=127.0.0.1:)8000", str(free_port()), page.read_text())
    for name, source in {"page.py": program(text), **saved_files(text)}.items():
        (tmp_path / name).write_text(source)
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": search_path()}, "text": True}
    with contextlib.ExitStack() as servers:
        for script in ["python -W error page.py", *scripts(text)]:
            if script.startswith("dataflow serve"):
                servers.enter_context(serving(script, **options))
            else:
                command = ["bash", "-eo", "pipefail", "-c", script]
                done = subprocess.run(command, capture_output=True, **options)
                assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"


def check_requirement(requirement):
    name, _, extras = requirement.rstrip("]").partition("[")
    known = PROJECT["optional-dependencies"]
    if name in (".", PROJECT["name"]):
        assert set(filter(None, extras.split(","))) <= set(known)
    else:
        tested = [re.match(r"[\w-]+", each)[0] for each in known["dev"]]
        assert name in tested or f" {requirement}\n" in MAKEFILE


def check_command(line):
    match shlex.split(line, comments=True):
        case ["make", *targets]:
            for target in (word for word in targets if "=" not in word):
                assert f"\n{target}:" in MAKEFILE
        case ["pip", "install", *words]:
            for requirement in (word for word in words if not word.startswith("-")):
                check_requirement(requirement)
        case ["python", "-m", "benchmarks", *rows]:
            assert set(rows) <= set(ROWS)
        case ["python", "-m", module, *_] if (ROOT / module.partition(".")[0]).is_dir():
            path = ROOT / module.replace(".", "/")
            assert (path / "__main__.py").exists() or (
                "__main__" in path.with_suffix(".py").read_text()
            )
        case ["python", script, *_] if "/" in script:
            assert (ROOT / script).is_file()
        case ["dataflow", name, *_] if name.isalpha():
            command = importlib.import_module(f"dataflow.cli.{name}").command
            listed = command.get_help(command.context_class(command))
            for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", line):
                assert re.search(rf"^  (-\w, )?{flag}\b(?!-)", listed, re.MULTILINE), flag


def check_commands(text):
    """Those that are not run: some in scripts, and all in synopses and in prose."""
    lines = [line for body in blocks(text, "sh") for line in NOT_RUN.findall(body)]
    lines += [line for body in blocks(text, "text") for line in body.splitlines()]
    lines += [" ".join(span.split()) for span in re.findall("`([^`]+)`", BLOCK.sub("", text))]
    for line in lines:
        if line.startswith(("make ", "pip install ", "python ", "dataflow ")):
            check_command(line)


def check_blocks(text):
    assert not re.search("```|~~~", BLOCK.sub("", text)), "a block is never closed"
    for _, language, body in BLOCK.findall(text):
        assert language in ("python", "sh", "js", "text", "json"), f"it is not run:\n{body}"
        assert language != "js" or FILE_NAME.match(body), f"it needs a file's name:\n{body}"
    for body in blocks(text, "json"):
        for value in re.split(r"\n(?=[{\[])", body):
            json.loads(value)
    for line in "".join(blocks(text, "text")).splitlines():
        assert not re.match(r"(\$|>>>|import|from \S+ import|python|pip|make) ", line), line
        if line.startswith("dataflow "):
            assert re.search(r"\b[A-Z]{3,}\b", line), f"it is no synopsis, so run it: {line}"
    for script in (each for each in scripts(text) if "dataflow serve" in each):
        assert "\n" not in script.replace("\\\n", ""), f"a server needs its own block:\n{script}"
    files = saved_files(text)
    code = "\n".join([program(text), *files.values()])
    for name in files:
        is_imported = re.search(rf"^(import|from) {Path(name).stem}\b", code, re.MULTILINE)
        assert is_imported or name in "".join(scripts(text)), f"nothing runs {name}"


@every_page
def test_what_the_other_commands_name_exists(page):
    check_commands(page.read_text())


@every_page
def test_no_block_of_code_goes_unrun(page):
    check_blocks(page.read_text())


@pytest.mark.parametrize(
    ("language", "body"),
    [
        ("", "dataflow show model.onnx"),
        ("console", "$ dataflow show model.onnx"),
        ("py", "print(1)"),
        ("js", "console.log(1)"),
        ("python", "# unused.py\nprint(1)"),
        ("json", "{a: 1}"),
        ("text", "dataflow show model.onnx"),
        ("text", "dataflow show MODEL [--fram N]"),
        ("sh", "dataflow serve model.onnx\npython client.py"),
        ("sh", "make tests"),
        ("sh", "pip install '.[serve,rays]'"),
        ("sh", "pip install --no-deps silero-vad==1.0"),
        ("sh", "python -m benchmarks steps"),
        ("sh", "python -m benchmarks.measure"),
    ],
)
def test_the_checks_refuse(language, body):
    text = f"```{language}\n{body}\n```\n"
    with pytest.raises((AssertionError, json.JSONDecodeError)):
        _ = check_blocks(text), check_commands(text)


@every_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", page.read_text())  # `f[i](x)` is code, and no link
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
