from dataclasses import dataclass
from pathlib import Path

from cganmotion.settings import FitSettings
from data_tools.commands.flags import command, import_tensorflow_quietly
from data_tools.settings import Settings, required


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: Path = required("A run folder from train_cgan or train_basis.")


@command
def main(options: Options, settings: FitSettings) -> None:
    """Carries targets from an MR into an ultrasound sweep."""
    import_tensorflow_quietly()
    from cganmotion.fit_files import fit_motion
    from cganmotion.loading import load_model

    summary = fit_motion(load_model(options.ckpt), settings)
    print(f"{summary}\n\nThe targets, transforms and overlay are in {settings.output}.")
