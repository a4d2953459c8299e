"""Trains and evaluates both models on phantoms, then moves targets in three unseen ones."""

import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from cganmotion.commands import eval_cgan, fit_motion, train_cgan
from data_tools.markups import read_markups
from data_tools.phantoms.cohort import simulations_folder
from data_tools.phantoms.unseen import write_unseen
from landmark_net.commands import detect_landmarks, eval_landmarks, train_landmarks

FOLDER = Path("runs/demo")
_PHANTOMS = 3


def run(
    main: Callable[[list[str]], int], name: str, may_refuse: bool = False, **flags: object
) -> str:
    """Runs a command as a user would, and returns what it printed."""
    arguments = [f"--{flag}={value}" for flag, value in flags.items()]
    print(f"\n$ bin/{name} {' '.join(arguments)}", flush=True)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(arguments)
    if status and not (may_refuse and status == 1):
        sys.exit(status)
    return printed.getvalue()


def carry_targets(number: int, motion: Path, landmarks: Path) -> str:
    """The whole chain on one unseen phantom. Returns how it went."""
    patient = FOLDER / f"unseen{number}"
    points, fit = FOLDER / f"points{number}.csv", FOLDER / f"fit{number}"
    truth, sweep = write_unseen(patient, number), patient / "sweep.nii.gz"
    run(detect_landmarks.main, "detect_landmarks", ckpt=landmarks, input=sweep, output=points)
    printed = run(
        fit_motion.main,
        "fit_motion",
        may_refuse=True,
        ckpt=motion,
        image=patient / "mr.nii.gz",
        gland=patient / "gland.nii.gz",
        targets=patient / "targets.mrk.json",
        points=points,
        sweep=sweep,
        output=fit,
    )
    if not printed:
        return f"Phantom {number}: the fit was refused."
    errors = np.linalg.norm(read_markups(fit / "targets.mrk.json").points - truth, axis=1)
    both = " and ".join(f"{error:.1f}" for error in errors)
    return f"Phantom {number}: {both} mm from their true places. See {fit / 'overlay.png'}."


def main() -> None:
    motion, landmarks = FOLDER / "motion", FOLDER / "landmarks"
    run(train_cgan.main, "train_cgan", flagfile="demo/motion.flags", run_dir=motion)
    motion_table = run(
        eval_cgan.main, "eval_cgan", ckpt=motion, samples=2000, glands=simulations_folder()
    )
    run(train_landmarks.main, "train_landmarks", flagfile="demo/landmarks.flags", run_dir=landmarks)
    landmark_table = run(eval_landmarks.main, "eval_landmarks", ckpt=landmarks)
    outcomes = [carry_targets(number, motion, landmarks) for number in range(_PHANTOMS)]

    print(f"\n# Motion from MR\n\n{motion_table}\n# Landmarks in ultrasound\n\n{landmark_table}")
    print("# Targets carried into the sweeps of unseen phantoms\n", *outcomes, "", sep="\n")
    print(f"Training curves: .venv/bin/tensorboard --logdir={FOLDER} --host=127.0.0.1")


if __name__ == "__main__":
    main()
