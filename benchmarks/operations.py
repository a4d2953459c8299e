"""Where a training step's time goes: python -m benchmarks.operations motion|landmarks cpu|paper."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.cases import from_memory
from benchmarks.setups import Setup
from cganmotion import MotionGan
from data_tools.reporting.tables import markdown_table
from landmark_net.gan import LandmarkGan

_SHOWN = 10


def main(model: str, size: str) -> None:
    # Not at the top: this project must set TensorFlow's defaults before it is imported.
    import tensorflow as tf
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(size, Path(folder))
        gan = (
            MotionGan(setup.gan, setup.grids)
            if model == "motion"
            else LandmarkGan(setup.landmarks, setup.canvas)
        )
        gan.compile()
        batches = from_memory(setup.dataset(gan))
        gan.fit(batches, steps_per_epoch=1, shuffle=False, verbose=0)
        with tf.profiler.experimental.Profile(folder):
            gan.fit(batches, steps_per_epoch=10 if size == "cpu" else 2, shuffle=False, verbose=0)
        trace = XSpace.FromString(next(Path(folder).rglob("*.xplane.pb")).read_bytes())
    times: Counter[str] = Counter()
    for plane in trace.planes:
        for event in (event for line in plane.lines for event in line.events):
            described = plane.event_metadata[event.metadata_id]
            if described.display_name:
                times[described.display_name] += event.duration_ps
    rows = [[name, f"{time / times.total():.1%}"] for name, time in times.most_common(_SHOWN)]
    print(markdown_table(["Operation", "Share of time"], rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
