"""Against pyigtl's own client, on loopback."""

import socket
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyigtl
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from landmark_net import LandmarkDetector
from landmark_net.commands.serve_landmarks import main
from tests.helpers import PATIENCE, refusal, ring_frame, serving

PIXELS, POINTS = ring_frame(np.random.default_rng(7))
OBLIQUE = from_matvec(Rotation.from_rotvec([2, -1, 0.5]).as_matrix() * [0.8, 1, 1], [5, -60, 70])
UPSIDE_DOWN = from_matvec(np.diag([1, -1, 1]), [0, 69, 0])
EXPECTED = apply_affine(OBLIQUE, np.pad(POINTS, [(0, 0), (0, 1)]))


@pytest.fixture(scope="module")
def detector(landmark_run):
    return LandmarkDetector(landmark_run)


def image(pixels=PIXELS[None], matrix=OBLIQUE, **values):
    return pyigtl.ImageMessage(pixels, matrix, device_name="Image", **values)


def reply(peer):
    status = peer.wait_for_message("LandmarkStatus", PATIENCE)
    points = peer.wait_for_message("Landmarks", PATIENCE)
    assert points.timestamp == status.timestamp
    shown = [
        one for one, colour in zip(points.positions, points.rgba_colors, strict=True) if colour[3]
    ]
    return SimpleNamespace(status=status.string, points=shown, stamp=status.timestamp)


def ask(client, message):
    client.send_message(message, wait=False)
    return reply(client)


def test_points_come_back_in_the_frames_own_world(detector):
    with serving(detector) as (server, client):
        assert server.address[0] == "127.0.0.1"
        first = ask(client, image(timestamp=12.5))
        assert (first.status, first.stamp) == ("ok", 12.5)
        np.testing.assert_allclose(first.points, EXPECTED, atol=2.5)
        for same in (
            image(world_coordinate_system="ras"),
            image(np.stack([PIXELS] * 3, axis=-1)[None]),
            image(PIXELS.astype(">u2")[None] * 9),
            image(PIXELS, OBLIQUE[:, [2, 0, 1, 3]]),  # pyigtl sends a 2D array along j and k.
        ):
            np.testing.assert_allclose(ask(client, same).points, first.points, atol=0.05)
        noise = np.random.default_rng(0).integers(0, 255, (1, 70, 96), np.uint8)
        for message, status in ((image(0 * noise), "blank"), (image(noise), "no_gland")):
            assert vars(ask(client, message)).items() >= {"status": status, "points": []}.items()


def test_frames_that_arrive_another_way_up(detector):
    with serving(detector, view="flipped") as (_, client):
        found = ask(client, image(PIXELS[None, ::-1], OBLIQUE @ UPSIDE_DOWN))
        np.testing.assert_allclose(found.points, EXPECTED, atol=2.5)
    with serving(detector, view="anatomical") as (_, client):
        for system, stored, pixels in (
            ("lps", POINTS, PIXELS),
            ("ras", [95, 69] - POINTS, np.flip(PIXELS)),
        ):
            message = image(pixels[None], np.diag([0.8, 1, 1, 1]), world_coordinate_system=system)
            found = np.array(ask(client, message).points)
            np.testing.assert_allclose(found[:, :2], stored * [0.8, 1], atol=2.5)


def test_a_frame_in_pixels_needs_its_spacing(detector):
    pixels, points = ring_frame(np.random.default_rng(7), (140, 140), (0.5, 0.5))
    with serving(detector) as (_, client):
        assert "--spacing_mm" in ask(client, image(pixels[None], np.eye(4))).status
    with serving(detector, spacing_mm=0.5) as (_, client):
        found = np.array(ask(client, image(pixels[None], np.eye(4))).points)
        np.testing.assert_allclose(found[:, :2], points, atol=5)
        assert "states a spacing" in ask(client, image()).status


def test_it_outlives_other_messages_and_peers_that_break_off(detector):
    whole = image().pack()
    huge = whole[:42] + (2**40).to_bytes(8) + whole[50:58]
    with serving(detector) as (server, client):
        for sent in (b"GET / HTTP/1.1\r\n" * 9, huge, b"\0\1" + b"\xff" * 56):
            with socket.create_connection(server.address, PATIENCE) as peer:
                peer.sendall(sent)
                assert peer.recv(1) == b""
        with socket.create_connection(server.address) as peer:
            peer.sendall(whole[:999])
        client.send_message(pyigtl.StringMessage("hello"), wait=False)
        client.send_message(pyigtl.TransformMessage(), wait=False)
        assert "not one 2D frame" in ask(client, image(np.stack([PIXELS] * 2))).status
        assert "not finite" in ask(client, image(np.full((1, 9, 9), np.nan))).status
        assert "flattens" in ask(client, image(matrix=OBLIQUE[:, [0, 0, 2, 3]])).status
        with socket.create_connection(server.address, PATIENCE) as peer:
            peer.sendall(whole[:34] + b"\xff" * 8 + whole[42:])
            assert peer.recv(7, socket.MSG_WAITALL).endswith(b"POINT")
        assert ask(client, image()).status == "ok"


def test_late_frames_are_dropped_for_the_newest(detector):
    busy, free, widths = threading.Event(), threading.Event(), []

    def detect(sweep):
        widths.append(sweep.frames.shape[-1])
        busy.set()
        free.wait(PATIENCE)
        return detector.detect(sweep)

    with serving(SimpleNamespace(detect=detect, synthetic=False)) as (server, client):
        client.send_message(image(timestamp=0), wait=False)
        assert busy.wait(PATIENCE)
        for late in range(1, 6):
            client.send_message(image(PIXELS[None, :, :-late], timestamp=late), wait=False)
        deadline = time.monotonic() + PATIENCE
        while [one[0]["timestamp"] for one in list(server._newest.values())] != [5]:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        free.set()
        while client.wait_for_message("LandmarkStatus", PATIENCE).timestamp != 5:
            pass
    assert widths == [96, 91]


def test_each_image_device_of_one_peer_is_answered_under_its_own_name(detector):
    with serving(detector) as (server, viewer), socket.create_connection(server.address) as probe:
        while len(server._has_sent) < 2:
            time.sleep(0.01)
        planes = {"Axial": PIXELS, "Sagittal": 0 * PIXELS}
        probe.sendall(
            b"".join(
                pyigtl.ImageMessage(a[None], OBLIQUE, device_name=n).pack()
                for n, a in planes.items()
            )
        )
        for number, device, status in (("", "Axial", "ok"), ("2", "Sagittal", "blank")):
            assert viewer.wait_for_message(f"LandmarkStatus{number}", PATIENCE).string == status
            assert set(viewer.wait_for_message(f"Landmarks{number}", PATIENCE).owners) == {device}


def test_frames_from_a_server_such_as_plus_are_answered_to_viewers(detector):
    with socket.create_server(("127.0.0.1", 0)) as scanner:
        scanner.settimeout(PATIENCE)
        with serving(detector, source="{}:{}".format(*scanner.getsockname())) as (_, viewer):
            scanner.accept()[0].close()  # It connects again.
            with scanner.accept()[0] as link:
                link.sendall(
                    image(PIXELS[None, ::-1], OBLIQUE @ UPSIDE_DOWN).pack()
                )  # As PLUS does.
                np.testing.assert_allclose(reply(viewer).points, EXPECTED, atol=2.5)


def test_the_command_names_a_busy_port_or_a_bad_source(landmark_run, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in refusal(main, capsys, ckpt=landmark_run, port=taken.getsockname()[1])
    assert "HOST:PORT" in refusal(main, capsys, ckpt=landmark_run, source="18944")
