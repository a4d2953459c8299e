from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.settings import Settings, labels_setting, required, setting
from data_tools.simulation.settings import SimulationSettings


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    input: Path = required(
        "One folder per patient: mr.*, gland.*, and perhaps rectum.* and bone.*."
    )
    output: Path = required("Folder for the simulations. The same command resumes it.")
    simulations: int = setting(512, "Simulations for each patient.", within=(1, 10**5))
    labels: tuple[str, ...] = labels_setting()
    jobs: int | None = setting(None, "Processes; unset, one a core.", within=(1, 1024))


@command
def main(options: Options, settings: SimulationSettings) -> None:
    """Simulates how a probe deforms each patient's prostate, and writes NiftySim's formats.

    simulate_motion --input=patients --output=simulations
    """
    from data_tools.simulation.cohort import simulate_cohort

    redraws = simulate_cohort(
        options.input,
        options.output,
        options.simulations,
        settings,
        options.jobs or -1,
        options.labels,
    )
    print(f"Finished. {redraws} unconverged or inverted solutions were redrawn. Next:")
    print(f"convert_motion --input={options.output} --output=... --mesh_units=m --mesh_frame=ras")
