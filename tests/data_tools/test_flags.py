import os
import re
import subprocess
import sys

import pytest

from cganmotion.commands.fit_motion import main
from cganmotion.settings import BasisSettings, Scoring
from data_tools.commands.flags import parse_flags
from data_tools.errors import InputError
from tests.helpers import ROOT


def test_a_repeated_list_grows_and_any_other_repeat_is_refused():
    (scoring,) = parse_flags(
        [Scoring], ["--labels=a,b", "--labels", "c", "--samples=3", "--samples=3"]
    )
    assert (scoring.labels, scoring.samples) == (("a", "b", "c"), 3)
    for arguments in (["--glands=a", "--glands", "b"], ["--swap_images", "--noswap_images"]):
        with pytest.raises(InputError, match="are both given"):
            parse_flags([Scoring], arguments)


def test_a_flag_overrules_a_flag_file_on_either_side_of_it(tmp_path):
    (tmp_path / "a").write_text("--steps=1\n--modes=2\n--channels=3\n")
    (tmp_path / "b").write_text("--modes=4\n")
    given = ["--steps=9", f"--flagfile={tmp_path / 'a'}", "--flagfile", str(tmp_path / "b")]
    (settings,) = parse_flags([BasisSettings], given)
    assert (settings.steps, settings.modes, settings.channels) == (9, 4, 3)


def test_help_lists_required_flags_first_and_all_that_are_missing_are_named(capsys):
    assert main(["--help"]) == 0
    titles = [line for line in capsys.readouterr().out.splitlines() if line[:1].isalpha()]
    assert titles[2:5] == ["Required", "Options", "Placing frames that state no position"]
    assert main(["--points=a"]) == 1
    assert re.findall(r"--(\w+) is required", capsys.readouterr().err) == [
        "gland",
        "targets",
        "output",
    ]
    assert main(["--version"]) == 0
    assert re.fullmatch(r"prostate-biopsy-models \d\S+\n", capsys.readouterr().out)


def test_printing_outlives_a_windows_code_page():
    code = "from data_tools.commands.flags import command; command(lambda: print('\\u524d\\xe9'))()"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True
    )
    assert done.stdout.strip() == b"\\u524d\xe9"
