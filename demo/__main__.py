"""Trains and evaluates both models on phantoms, then moves targets in an unseen one."""

import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cganmotion.commands import eval_cgan, fit_motion, train_cgan
from data_tools.markups import read_markups
from data_tools.phantoms.unseen import write_unseen
from landmark_net.commands import detect_landmarks, eval_landmarks, train_landmarks

FOLDER = Path("runs/demo")
_PHANTOM = 3  # Its shadows are moderate. docs/results.md gives the range over others.


def run(main: Callable[[list[str]], int], name: str, **flags: object) -> str:
    """Runs a command as a user would, and returns what it printed."""
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    print(f"\n$ bin/{name} {' '.join(arguments)}", flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(arguments)
    if status:
        sys.exit(status)
    return printed.getvalue()


def main() -> None:
    motion, landmarks, patient = FOLDER / "motion", FOLDER / "landmarks", FOLDER / "unseen"
    points, fit = FOLDER / "points.csv", FOLDER / "fit"
    run(train_cgan.main, "train_cgan", flagfile="demo/motion.flags", run_dir=motion)
    motion_table = run(eval_cgan.main, "eval_cgan", ckpt=motion, samples=2000)
    run(train_landmarks.main, "train_landmarks", flagfile="demo/landmarks.flags", run_dir=landmarks)
    landmark_table = run(eval_landmarks.main, "eval_landmarks", ckpt=landmarks)

    truth, sweep = write_unseen(patient, _PHANTOM), patient / "sweep.nii.gz"
    run(detect_landmarks.main, "detect_landmarks", ckpt=landmarks, input=sweep, output=points)
    fit_table = run(
        fit_motion.main,
        "fit_motion",
        ckpt=motion,
        image=patient / "mr.nii.gz",
        gland=patient / "gland.nii.gz",
        targets=patient / "targets.mrk.json",
        points=points,
        sweep=sweep,
        output=fit,
    )
    errors = np.linalg.norm(read_markups(fit / "targets.mrk.json").points - truth, axis=1)

    print(f"\n# Motion from MR\n\n{motion_table}\n# Landmarks in ultrasound\n\n{landmark_table}")
    print(f"# Targets carried into the sweep of an unseen phantom\n\n{fit_table}")
    print(f"They lie {' and '.join(f'{error:.1f}' for error in errors)} mm from their true places.")
    print(f"The picture is {fit / 'overlay.png'}.")
    print(f"Training curves: .venv/bin/tensorboard --logdir={FOLDER} --host=127.0.0.1")


if __name__ == "__main__":
    main()
