import json
import shutil

import pytest

from edgeattn import EdgeAttnError
from edgeattn.core.own_files import LEDGER
from edgeattn.deployment.folder import staged, write_manifest

CONFIG = "triton/models/detector/config.pbtxt"
FIRST = {"model.onnx": "one", "model.fp32.onnx": "same", "report.html": "one", CONFIG: "count: 2"}
SECOND = FIRST | {"model.onnx": "two", "report.html": "two"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def deploy(folder, files):
    with staged(folder) as stage:
        write(stage, files)
        write_manifest(stage, {"verdict": None})


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in (LEDGER, "deploy.json")]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_copied_folder_is_replaced_and_loses_what_is_no_longer_deployed(tmp_path):
    deploy(tmp_path / "a", FIRST)
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    deploy(copy, {"model.onnx": "two"})
    assert contents(copy) == {"model.onnx": "two"}


def test_an_edited_file_stops_the_next_deployment_before_any_work(tmp_path):
    deploy(tmp_path, FIRST)
    write(tmp_path, {CONFIG: "count: 8"})
    with pytest.raises(EdgeAttnError, match=r"config.pbtxt has changed"), staged(tmp_path):
        pytest.fail("the slow work began")
    assert contents(tmp_path) == FIRST | {CONFIG: "count: 8"}
    (tmp_path / CONFIG).rename(tmp_path / "mine.pbtxt")
    deploy(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"mine.pbtxt": "count: 8"}


def test_an_edit_during_a_deployment_is_kept_and_nothing_changes(tmp_path):
    deploy(tmp_path, FIRST)
    with pytest.raises(EdgeAttnError, match="has changed"), staged(tmp_path) as stage:
        write(stage, SECOND)
        write(tmp_path, {CONFIG: "count: 8"})
    assert contents(tmp_path) == FIRST | {CONFIG: "count: 8"}


def test_a_folder_without_hashes_is_migrated_with_every_edit(tmp_path):
    write(tmp_path, FIRST | {CONFIG: "count: 8", "model.engine": "old", "triton/notes": "mine"})
    write(tmp_path, {"deploy.json": json.dumps({"format": 1, "files": [*FIRST, "model.engine", "../outside"]})})
    kept = {"model.onnx": "one", "report.html": "one", "model.engine": "old", CONFIG: "count: 8"}
    expected = SECOND | {"triton/notes": "mine"} | {f"deploy-earlier/{name}": text for name, text in kept.items()}
    for _ in range(2):
        deploy(tmp_path, SECOND)
        assert contents(tmp_path) == expected
        assert json.loads((tmp_path / "deploy.json").read_text()) == {
            "format": 2,
            "files": sorted(SECOND),
            "verdict": None,
        }


def test_a_folder_of_format_2_that_was_copied_without_its_hashes_keeps_its_files(tmp_path):
    deploy(tmp_path, FIRST)
    (tmp_path / LEDGER).unlink()
    deploy(tmp_path, SECOND)
    assert contents(tmp_path) == SECOND | {"deploy-earlier/model.onnx": "one", "deploy-earlier/report.html": "one"}


def test_a_users_own_triton_files_are_not_overwritten(tmp_path):
    write(tmp_path, {"triton/client.py": "mine"})
    with pytest.raises(EdgeAttnError, match="would be overwritten"):
        deploy(tmp_path, {"triton/client.py": "new"})
    deploy(tmp_path, {"report.html": "new"})
    assert contents(tmp_path) == {"triton/client.py": "mine", "report.html": "new"}


def test_two_deployments_cannot_share_a_folder(tmp_path):
    with staged(tmp_path) as stage:
        write(stage, FIRST)
        with pytest.raises(EdgeAttnError, match="Another run"):
            deploy(tmp_path, SECOND)
    assert contents(tmp_path) == FIRST
