"""Starts the child. It is run by its path, so it first makes a package of its folder."""

import importlib.util
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the fork prints goes to the log.
    if not hasattr(sys, "addaudithook"):
        sys.exit("edgeattn needs Python 3.8 or later to run a fork.")
    folder = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location("_edgeattn", folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    importlib.import_module("_edgeattn.server").serve(replies)
