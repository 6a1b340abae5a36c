"""The manual's links, and its commands and Python, run as written in a folder that holds the files they name."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgeattn.engines.target import can_build
from tests.support.workspace import ROOT, fill_workspace

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
RUN = [README, *sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs" / "python.md"]
LINKING = [*sorted(ROOT.glob("*.md")), *MANUAL, *sorted(ROOT.glob("examples/**/*.md")), ROOT / "benchmarks/README.md"]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def commands(text):
    """A shell command for each block that runs. One that begins with a comment naming a file writes that file."""
    for excuse, language, code in BLOCK.findall(text):
        if excuse or "pip install" in code:
            continue
        if file := re.match(r"# ([\w-]+\.\w+)\n", code):
            yield f"cat > {file[1]} <<'END'\n{code}END\n"
        elif language == "python":
            yield f"python - <<'END'\n{code}END\n"
        elif language in ("sh", "bash"):
            yield code


def without_gpu(script):
    """Engines are built for a card that is not here, and the ONNX files of the same names run in their place."""
    script = re.sub(r"-o (\S+)\.engine\b", r"--target sm86 -o \1.plan", script)
    return re.sub(r"(?<=\w)\.engine\b", ".onnx", script)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    pytest.importorskip("torch")
    return fill_workspace(tmp_path_factory.mktemp("workspace"))


@pytest.mark.slow
@pytest.mark.parametrize("page", RUN, ids=page_name)
def test_commands_run_and_write_what_they_name(page, workspace, tmp_path):
    home = shutil.copytree(workspace, tmp_path / "home", symlinks=True)
    script = "".join(commands(page.read_text("utf-8")))
    assert script
    if ".engine" in script and not can_build("auto"):
        pytest.importorskip("tensorrt_rtx")
        script = without_gpu(script)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-exc", script],
        cwd=home,
        env={**os.environ, "PATH": path, "HOME": str(home)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for output in re.findall(r" (?:-o|--save|--json|--txt) (\w[\w./-]*)", script):
        written = [file for place in home.rglob(output.rstrip("/")) for file in (place, *place.glob("*"))]
        assert any(file.is_file() and file.stat().st_size for file in written), output


def test_blocks_are_run_saved_or_excused():
    text = (
        "```sh\nfirst\n```\n```text\nits output\n```\n"
        "<!-- not run: needs a Jetson -->\n```sh\nsecond\n```\n"
        "```yaml\n# a.yaml\nnc: 1\n```\n```python\nthird()\n```\n"
    )
    saved, python = "cat > a.yaml <<'END'\n# a.yaml\nnc: 1\nEND\n", "python - <<'END'\nthird()\nEND\n"
    assert list(commands(text)) == ["first\n", saved, python]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


@pytest.mark.parametrize("page", LINKING, ids=page_name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings], target


def test_the_readme_links_every_page():
    assert not [name for name in map(page_name, MANUAL) if f"]({name}" not in prose(README)]
