import json

import numpy as np

from cganmotion.commands import eval_cgan, sample_motion, train_basis
from data_tools.geometry import origins
from data_tools.io.synthetic import NOTICE, is_synthetic
from data_tools.phantoms import cohort
from data_tools.phantoms.anatomy import Anatomy
from data_tools.phantoms.ultrasound import scan
from data_tools.ultrasound.canvas import Canvas
from tests.helpers import flags


def test_a_sweep_is_seeded_and_annotated_on_the_deformed_gland():
    anatomy = Anatomy(np.random.default_rng(1))
    sweep, again = (scan(anatomy, np.random.default_rng(2)) for _ in range(2))
    np.testing.assert_array_equal(sweep.image.array, again.image.array)
    indices = [[*point, k] for k, points in sweep.landmarks.items() for point in points]
    points = sweep.image.grid.to_mm(indices)
    deformed, still = (
        np.abs(anatomy.gland(p) - 1).mean() for p in (origins(sweep.field, points), points)
    )
    assert deformed < 0.04 < still


def test_the_synthetic_mark_reaches_logs_reports_and_predictions(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name, count in (("MOTION_PATIENTS", 2), ("SIMULATIONS", 4), ("ULTRASOUND_PATIENTS", 1)):
        monkeypatch.setattr(cohort, name, count)
    assert cohort.ultrasound_records(Canvas(size=64, spacing_mm=1.4)).synthetic
    run, mr = tmp_path / "run", cohort.cache_folder() / "anatomy" / "phantom00" / "mr.nii.gz"
    values = {"phantom_fov_mm": 40, "folds": 2, "modes": 1, "channels": 1, "steps": 1}
    assert train_basis.main(flags(data="phantom", run_dir=run, **values)) == 0
    assert NOTICE in capsys.readouterr().err
    assert eval_cgan.main(flags(ckpt=run, samples=5)) == 0
    assert NOTICE in capsys.readouterr().out
    assert json.loads((run / "evaluation" / "metrics.json").read_text())["synthetic"]
    assert sample_motion.main(flags(ckpt=run, image=mr, samples=1, output=tmp_path / "u")) == 0
    assert is_synthetic(tmp_path / "u")
