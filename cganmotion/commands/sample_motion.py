from dataclasses import dataclass
from pathlib import Path

from cganmotion.settings import SampleSettings
from data_tools.commands.flags import command
from data_tools.settings import Settings, required, shipped_setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: Path = shipped_setting("train_cgan or train_basis")
    image: Path = required("One MR: NIfTI, NRRD, MetaImage or a folder of DICOM slices.")
    output: Path = required("A folder for NIfTI fields, or a file ending in .h5.")


@command
def main(options: Options, settings: SampleSettings) -> None:
    """Samples how the probe may deform the prostate in one MR.

    sample_motion --image=mr.nii.gz --output=fields
    """
    from cganmotion.loading import load_model
    from cganmotion.sampling import write_samples

    model = load_model(options.ckpt, settings.samples)
    write_samples(model, options.image, options.output, settings)
    print(f"Wrote {settings.samples:,} fields to {options.output}.")
