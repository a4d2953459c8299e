import errno
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from data_tools.commands.flags import command
from data_tools.errors import InputError
from data_tools.io.files import atomic_file
from data_tools.io.outputs import atomic_folder
from tests.helpers import ROOT


def test_a_rerun_clears_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    code = (
        "import os, sys, pathlib; from data_tools.io.outputs import atomic_folder\n"
        "with atomic_folder(pathlib.Path(sys.argv[1])) as p: (p / 'scan').touch(); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "out[1]"], cwd=ROOT)
    assert list(tmp_path.glob(".partial-*/scan"))
    with atomic_folder(tmp_path / "out[1]") as partial:
        with pytest.raises(InputError, match="another process"), atomic_folder(tmp_path / "out[1]"):
            pass
        assert partial.exists()
    assert [path.name for path in tmp_path.rglob("*")] == ["out[1]"]


def test_a_full_disk_is_one_line_whichever_library_meets_it(tmp_path, capsys, monkeypatch):
    @command
    def main():
        raise RuntimeError(f"writer.cc:12\n{os.strerror(errno.ENOSPC)}\n[[node]]")

    assert main([]) == 1 and capsys.readouterr().err.count("\n") == 1
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**22))
    with pytest.raises(InputError, match="no room"), atomic_file(tmp_path / "a.h5", 2**23):
        pytest.fail("HDF5 would crash")
