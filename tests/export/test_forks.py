"""`--fork`, on the small fork beside this file."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgeattn
from edgeattn import Detector, EdgeAttnError
from edgeattn.core.letterbox import to_input
from edgeattn.export.child import started
from edgeattn.graph.photos import sample_canvases
from edgeattn.tasks.obb import corners_of

pytest.importorskip("torch")
pytestmark = pytest.mark.slow
CANVAS = sample_canvases(None, (64, 64))[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The fork, with checkpoints and its own answers in runs/."""
    fork = shutil.copytree(Path(__file__).with_name("tiny_fork"), tmp_path_factory.mktemp("forks") / "my fork")
    (fork / "runs").mkdir()
    np.save(fork / "runs" / "image.npy", to_input(CANVAS[None], "float_nchw_rgb"))
    subprocess.run([sys.executable, "-B", "train.py"], cwd=fork, check=True, timeout=120)
    return fork


@pytest.fixture
def fork(trained, tmp_path):
    """A copy that a test may edit."""
    return shutil.copytree(trained, tmp_path / trained.name)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def assert_best_detection_is(path, centre_size, scores):
    anchor, class_id = np.unravel_index(scores.argmax(), scores.shape)
    centre, size = np.split(centre_size[anchor], 2)
    with Detector(path, conf=0.01, device="cpu") as detector:
        found = detector(CANVAS)
        assert detector.names == ("cat", "dog", "bird")
    assert (found.class_id[0], found.confidence[0]) == (class_id, pytest.approx(scores.max(), abs=1e-4))
    assert found.xyxy[0] == pytest.approx(np.r_[centre - size / 2, centre + size / 2].clip(0, 64), abs=0.01)


def test_a_fork_is_exported_as_its_own_code_computes_it(cli, fork, tmp_path, monkeypatch):
    """In FP16, pruned, with a moved class, one from the training script, a lost loss and a stored method."""
    (elsewhere := tmp_path / "elsewhere" / "models").mkdir(parents=True)
    (elsewhere / "__init__.py").write_text("raise SystemExit('the wrong models')")
    monkeypatch.setenv("PYTHONPATH", str(elsewhere.parent))
    monkeypatch.chdir(fork)
    before = contents(fork)
    outcome = cli("export", "--weights", "runs/best.pt", "--fork", ".", "-o", tmp_path / "m.onnx", "--batch", 2)
    assert outcome.code == 0 and "the fork's own forward pass" in " ".join(outcome.text.split()), outcome.text
    assert contents(fork) == before and str(tmp_path).encode() not in (tmp_path / "m.onnx").read_bytes()
    rows = np.load(fork / "runs" / "best.npy")[0].T
    assert_best_detection_is(tmp_path / "m.onnx", rows[:, :4], rows[:, 4:])


def test_a_head_of_its_own_is_kept_and_its_landmarks_are_no_classes(trained, tmp_path):
    done = edgeattn.export_onnx(trained / "runs" / "landmarks.pt", tmp_path / "m.onnx", fork=trained)
    assert done.info.head.own_decoding and any("2 more numbers" in note for note in done.notes)
    rows = np.load(trained / "runs" / "landmarks.npy")[0]
    assert_best_detection_is(done.path, rows[:, :4], rows[:, 7:] * rows[:, 4:5])


@pytest.mark.parametrize(("head", "own"), [("Segment", False), ("Pose", False), ("OBB", True)])
def test_other_tasks_give_what_the_fork_does(trained, tmp_path, head, own):
    done = edgeattn.export_onnx(trained / "runs" / f"{head}.pt", tmp_path / "m.onnx", fork=trained)
    assert (done.info.head.task, done.info.head.own_decoding) == (head.lower(), own)
    rows = np.load(trained / "runs" / f"{head}.npy")[0].T
    best = rows[rows[:, 4:7].max(axis=1).argmax()]
    with Detector(done.path, conf=0.01, device="cpu") as detector:
        found = detector(CANVAS)[0]
    if head == "Segment":
        assert found.mask.shape == (1, 64, 64) and found.confidence == pytest.approx(best[4:7].max(), abs=1e-4)
    elif head == "Pose":
        assert found.keypoints.ravel() == pytest.approx(best[7:].clip(0, 64), abs=0.01)
    else:
        assert found.corners == pytest.approx(corners_of(best[None, [0, 1, 2, 3, 7]]), abs=0.01)


def test_a_classifier_is_refused(trained, tmp_path):
    with pytest.raises(EdgeAttnError, match="is a classifier"):
        edgeattn.export_onnx(trained / "runs" / "Classify.pt", tmp_path / "m.onnx", fork=trained)


def test_deploy_reaches_int8_and_names_the_forks_modules(trained, tmp_path):
    photos = list(sample_canvases(None, (64, 64)))
    weights = trained / "runs" / "end2end.pt"
    done = edgeattn.deploy(weights, tmp_path / "out", fork=trained, precision="int8", images=photos * 4, device="cpu")
    info, page = done.export.info, (done.path / "report.html").read_text()
    assert (info.head.nms, info.head.own_decoding, info.attention) == (False, False, {"model.1": "Gate"})
    assert "Gate" in page and "the forward pass of the fork" in page and info.provenance["compared_with"] == "fork"
    with Detector(done.export.path, conf=0.01, device="cpu") as detector:
        assert detector(CANVAS).confidence[:3] == pytest.approx(
            np.load(weights.with_suffix(".npy"))[0, :3, 4], abs=1e-4
        )


def test_inspect_names_the_forks_layers_from_a_config_and_weights_alone(cli, trained, tmp_path):
    (tmp_path / "any.yaml").touch()
    outcome = cli(
        "inspect", trained / "runs" / "state.pt", "--model", tmp_path / "any.yaml", "--fork", trained, "--imgsz", 64
    )
    assert outcome.code == 0 and "*Gate" in outcome.text and "SPPF" in outcome.text, outcome.text


def test_the_code_runs_offline_in_its_own_python_and_leaves_no_trace(fork, tmp_path):
    """That Python finds neither edgeattn nor onnx. Each habit is tried on this computer alone."""
    habits = """
import socket, subprocess, sys
from pathlib import Path

sys.modules.update(onnx=None, edgeattn=None)
print("noise")
listener = socket.create_server(("127.0.0.1", 0))
for habit in (
    lambda: socket.socket().connect(listener.getsockname()),
    lambda: Path(__file__).with_name("settings.json").write_text("{}"),
    lambda: Path(__file__).with_name("logs").mkdir(),
    lambda: subprocess.run([sys.executable, "-c", "", "pip", "install"]),
):
    try:
        habit()
    except OSError as error:
        assert "edgeattn" in str(error)
    else:
        sys.exit("a habit was not stopped")
"""
    (fork / "models" / "__init__.py").write_text(habits)
    before = contents(fork)
    edgeattn.export_onnx(fork / "runs" / "end2end.pt", tmp_path / "m.onnx", fork=fork.parent, python=sys.executable)
    assert contents(fork) == before


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("extension", "import window_kernels_cuda", "does not run on the CPU: ModuleNotFoundError"),
        ("nonzero", "torch.nonzero", "cannot be exported as it is written.\n.*\n.*NonZero"),
        ("numpy", "def forward(self, x):\n        if self.trouble", "does what tracing cannot follow"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_layer_and_line(trained, tmp_path, name, source, message):
    text = (trained / "models" / "common.py").read_text()
    line = text[: text.index(source)].count("\n") + 1
    with pytest.raises(EdgeAttnError, match=rf"Layer model\.4 \(Odd\), at .*common\.py:{line}, {message}"):
        edgeattn.export_onnx(trained / "runs" / f"{name}.pt", tmp_path / "m.onnx", fork=trained, imgsz=64)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "models/common.py",
            "import torch\n",
            "import torch, absent_tools\n",
            "needs the package absent_tools.*--python",
        ),
        ("blocks/attention.py", "class Tokens", "class Other", r"classes that are not in .*: models\.old\.Tokens\."),
        ("train.py", "class Loss:", "class Tokens:", "define it in different ways"),
    ],
)
def test_code_that_is_not_the_checkpoints_is_refused(fork, tmp_path, file, old, new, message):
    edit(fork / file, old, new)
    with pytest.raises(EdgeAttnError, match=message):
        edgeattn.export_onnx(fork / "runs" / "best.pt", tmp_path / "m.onnx", fork=fork)


def test_installed_code_is_the_fork_only_when_asked(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(trained))
    arguments = {"weights": str(trained / "runs" / "end2end.pt"), "config": None}
    with started(None) as child:
        assert child.ask("open", folder=None, **arguments)["names"] == ["cat", "dog", "bird"]
        with pytest.raises(EdgeAttnError, match="holds none of the checkpoint's classes"):
            child.ask("open", folder=str(tmp_path), **arguments)


def test_a_checkpoint_that_runs_commands_is_refused(trained, tmp_path):
    (tmp_path / "bad.pt").write_bytes(b"cos\nmkdir\n(V" + str(tmp_path / "ran").encode() + b"\ntR.")
    with pytest.raises(EdgeAttnError, match=r"asks to run os\.mkdir"):
        edgeattn.export_onnx(tmp_path / "bad.pt", tmp_path / "m.onnx", fork=trained)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("command", ["export", "deploy", "inspect"])
def test_a_checkpoint_inside_a_fork_is_not_guessed_at(cli, trained, tmp_path, command):
    arguments = [
        command,
        "--weights",
        trained / "runs" / "best.pt",
        *["-o", tmp_path / "m.onnx"] * (command != "inspect"),
    ]
    outcome = cli(*arguments)
    assert outcome.code == 1 and f"--fork '{trained}'" in outcome.text and "--no-fork" in outcome.text
    assert "--no-fork" not in cli(*arguments, "--no-fork").text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fork": "nowhere"}, "is not a folder"),
        ({"fork": ".", "python": "no-such-python"}, "is not a program"),
        ({"fork": ".", "python": shutil.which("false")}, "ended with status 1"),
        ({"fork": ".", "no_fork": True}, "--no-fork"),
        ({"fork": ".", "heads": 4}, "Leave out --heads"),
    ],
)
def test_bad_options_are_refused(trained, tmp_path, options, message):
    with pytest.raises(EdgeAttnError, match=message):
        edgeattn.export_onnx(trained / "runs" / "best.pt", tmp_path / "m.onnx", **options)
