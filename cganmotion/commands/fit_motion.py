from dataclasses import dataclass
from pathlib import Path

from cganmotion.settings import FitSettings
from data_tools.commands.flags import command
from data_tools.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: Path | None = setting(None, "A run of train_cgan or train_basis; unset, no motion model.")


@command
def main(options: Options, settings: FitSettings) -> None:
    """Carries targets from an MR into ultrasound.

    fit_motion --gland=mr_gland.nrrd --points=us_gland.nrrd --targets=lesion.nrrd --output=fit
    """
    from cganmotion.fitting.files.fit_motion import fit_motion
    from cganmotion.fitting.files.outputs import SLICER
    from cganmotion.fitting.prior import SAMPLES

    model = None
    if options.ckpt:
        from cganmotion.loading import load_model

        model = load_model(options.ckpt, SAMPLES)
    summary = fit_motion(model, settings)
    print(f"{summary}\n\nThe targets, masks, transforms and overlay are in {settings.output}.")
    print(SLICER)
