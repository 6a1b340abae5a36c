import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeattn import EdgeAttnError
from edgeattn.core.files import atomic_path, write_atomic
from edgeattn.core.own_files import LEDGER, OwnFolder, model_file, own_file

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs file locks")


def run(folder, files):
    with closing(OwnFolder(folder, files)) as own:
        own.check(files)
        for name, text in files.items():
            own.remove(name) if text is None else own.write(name, text)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


NAMES = st.sampled_from(["a.txt", "sub/a.txt", 'line\nbreak "é".txt'])


@given(st.lists(st.tuples(st.booleans(), NAMES, st.none() | st.sampled_from("abc")), max_size=8))
def test_a_run_changes_a_file_only_if_the_user_has_not(tmp_path_factory, steps):
    folder, theirs = tmp_path_factory.mktemp("steps"), set()
    for by_user, name, text in steps:
        path = folder / name
        if by_user:
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"edited {text}") if text else path.unlink(missing_ok=True)
            theirs = theirs | {name} if text else theirs - {name}
        elif name in theirs:
            with pytest.raises(EdgeAttnError, match="would be overwritten"):
                run(folder, {name: text})
            assert path.read_text().startswith("edited")
        else:
            run(folder, {name: text})
            assert (path.read_text() if path.exists() else None) == text


@pytest.mark.parametrize("text", ["new", None])
def test_an_edit_made_during_the_run_is_kept(tmp_path, text):
    run(tmp_path, {"a": "old"})
    with closing(OwnFolder(tmp_path, ["a"])) as own:
        own.check(["a"])
        (tmp_path / "a").write_text("odd")
        with pytest.raises(EdgeAttnError, match="has changed"):
            own.write("a", text) if text else own.remove("a")
    assert (tmp_path / "a").read_text() == "odd" and listing(tmp_path) == [LEDGER, "a"]


def test_runs_killed_just_before_or_after_a_file_changes_can_be_repeated(tmp_path):
    script = """if True:
        import os, pathlib, sys
        from edgeattn.core.own_files import OwnFolder
        own = OwnFolder(pathlib.Path(sys.argv[1]), ["a", "b"])
        own.write("a", sys.argv[2])
        pathlib.Path.replace = lambda *_: os.kill(os.getpid(), 9)
        own.write("b", sys.argv[2])
    """
    run(tmp_path, {"a": "0", "b": "0"})
    for text in "12":
        assert subprocess.run([sys.executable, "-c", script, tmp_path, text]).returncode == -9
    assert len(list(tmp_path.glob(".*.partial"))) == 1 and (tmp_path / "b").read_text() == "0"
    run(tmp_path, {"a": "3", "b": "3"})
    assert listing(tmp_path) == [LEDGER, "a", "b"]


def test_partial_files_are_removed_unless_they_are_in_use(tmp_path):
    (tmp_path / ".0123456789ab.partial.onnx").touch()
    (tmp_path / ".0123456789ab.partial.deploy/triton").mkdir(parents=True)
    (tmp_path / ".mine.partial").touch()
    with atomic_path(tmp_path / "a.onnx") as partial:
        partial.write_text("a")
        write_atomic(tmp_path / "b", "b")
    assert listing(tmp_path) == [".mine.partial", "a.onnx", "b"]


def test_runs_share_a_folder_but_not_a_file(tmp_path):
    with closing(OwnFolder(tmp_path, ["a"])), pytest.raises(EdgeAttnError, match="Another run"):
        run(tmp_path, {"b": "1", "a": "1"})
    for text in "12":
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(run, [tmp_path] * 24, [{str(number): text} for number in range(24)]))
    assert len(listing(tmp_path)) == 25


def test_a_damaged_ledger_loses_no_file(tmp_path):
    run(tmp_path, {"a": "1", "b": "1"})
    (tmp_path / LEDGER).write_bytes(b'\0\xff\n7\n{"a": 1}\n' + (tmp_path / LEDGER).read_bytes()[:-9])
    run(tmp_path, {"a": "2"})
    with pytest.raises(EdgeAttnError, match="would be overwritten"):
        run(tmp_path, {"b": "2"})


def test_a_run_that_writes_nothing_leaves_nothing(tmp_path):
    with own_file(tmp_path / "new/deep/a.json"):
        pass
    assert not listing(tmp_path)


def test_an_empty_file_and_a_link_may_be_named_as_the_output(tmp_path):
    (tmp_path / "a.json").touch()
    (tmp_path / "link.json").symlink_to("a.json")
    for name in "link.json", "a.json":
        with own_file(tmp_path / name) as file:
            file.write(name)
        assert (tmp_path / "a.json").read_text() == name


def test_a_model_replaces_a_link_and_not_what_it_names(tmp_path):
    for name in "v1.onnx", "current.onnx":
        with model_file(tmp_path / name) as partial:
            partial.write_text(name)
        if name == "v1.onnx":
            (tmp_path / "current.onnx").symlink_to(name)
    assert [(tmp_path / name).read_text() for name in ("v1.onnx", "current.onnx")] == ["v1.onnx", "current.onnx"]


def test_a_model_takes_its_name_and_another_file_of_that_name_is_kept(tmp_path):
    def export(text):
        with model_file(tmp_path / "m.onnx") as partial:
            write_atomic(partial, text)
        return {path.name: path.read_text() for path in tmp_path.glob("m*")}

    (tmp_path / "m.onnx").write_text("theirs")
    assert export("1") == {"m.onnx": "1", "m-earlier.onnx": "theirs"}
    assert export("2") == {"m.onnx": "2", "m-earlier.onnx": "theirs"}
    (tmp_path / "m.onnx").write_text("edited")
    assert export("3") == {"m.onnx": "3", "m-earlier.onnx": "theirs", "m-earlier-2.onnx": "edited"}
