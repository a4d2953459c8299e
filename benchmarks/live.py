"""`make bench-live`: frame-to-points time and memory of `serve_landmarks`, fed in real time.

python -m benchmarks.live SECONDS RUN names another length than ten minutes, and a trained run.
"""

import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyigtl

from data_tools.io.files import write_json
from data_tools.phantoms.ultrasound import Examination

RATE, PIXEL_MM = 60, 0.17
_HEADER = pyigtl.MessageBase.IGTL_HEADER_SIZE
_TIMESTAMP = slice(34, 38)  # Its whole seconds, which carry each frame's number here.


def packed_frames() -> list[bytearray]:
    examination = Examination.random(np.random.default_rng(0), off_centre_mm=3)
    frames = (examination.frame(height, 640, PIXEL_MM)[None, 80:560] for height in range(-10, 10))
    matrix = np.diag([PIXEL_MM, PIXEL_MM, 1, 1])
    return [bytearray(pyigtl.ImageMessage(one, matrix, timestamp=0).pack()) for one in frames]


def resident_mb(process: subprocess.Popen) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) / 1024


def measure(server: subprocess.Popen, link: socket.socket, seconds: int) -> dict[str, Any]:
    frames, memory = packed_frames(), []
    sent, answered = np.full((2, RATE * seconds), np.nan)

    def listen() -> None:
        with link.makefile("rb") as stream:
            while header := stream.read(_HEADER):
                fields = pyigtl.MessageBase.parse_header(header)
                stream.read(fields["body_size"])
                if fields["message_type"] == "POINT":
                    answered[round(fields["timestamp"])] = time.perf_counter()

    threading.Thread(target=listen, daemon=True).start()
    start = time.perf_counter()
    for number in range(len(sent)):
        frame = frames[number % len(frames)]
        frame[_TIMESTAMP] = number.to_bytes(4)
        time.sleep(max(start + number / RATE - time.perf_counter(), 0))
        sent[number] = time.perf_counter()
        link.sendall(frame)
        if (number + 1) % (len(sent) // 10) == 0:
            threading.Thread(target=lambda: memory.append(resident_mb(server))).start()
    time.sleep(0.5)
    median, p99, worst = 1000 * np.nanpercentile(answered - sent, [50, 99, 100])
    counts = {"frames": len(sent), "dropped": int(np.isnan(answered).sum())}
    return counts | {"median_ms": median, "p99_ms": p99, "worst_ms": worst, "resident_mb": memory}


def main(seconds: str = "600", run: str = "") -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not run:
            from benchmarks.setups import Setup

            run = str(Setup("cpu", Path(folder)).landmark_model().run.folder)
        command = [sys.executable, "bin/serve_landmarks", f"--ckpt={run}", "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert server.stdout
                port = int(server.stdout.readline().strip(".\n").rpartition(":")[2])
                with socket.create_connection(("127.0.0.1", port)) as link:
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    result = measure(server, link, int(seconds))
            finally:
                server.terminate()
    write_json(Path("benchmarks/out/live.json"), result)
    print(*(f"{name}: {np.round(value, 1)}" for name, value in result.items()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
