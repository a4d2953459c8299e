"""Keeps the newest frame of each stream, and answers it. A frame that is overtaken is dropped.

pyigtl packs the messages. Its own server polls every 10 ms, and never notices that a peer has left.
"""

import contextlib
import logging
import select
import socket
import threading
from dataclasses import dataclass, replace

from data_tools.errors import InputError
from landmark_net.detection.inference import FrameDetector
from landmark_net.detection.messages import Received, answer, next_image
from landmark_net.settings import ServeSettings

log = logging.getLogger(__name__)

_MOST_PEERS, _MOST_STREAMS = 16, 16
_RETRY_SECONDS = 1.0


@dataclass(frozen=True)
class _Stream:
    """One image device of one peer, such as one plane of a biplane probe."""

    peer: socket.socket
    number: int
    settings: ServeSettings


class LandmarkServer:
    def __init__(self, detector: FrameDetector, settings: ServeSettings) -> None:
        self.detector, self.settings = detector, settings
        self._source = _host_and_port(settings.source) if settings.source else None
        try:
            self._listener = socket.create_server((settings.host, settings.port))
        except OSError as error:
            raise InputError(
                f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}). "
                "Choose another --port or --host."
            ) from error
        self.address: tuple[str, int] = self._listener.getsockname()
        self._changed, self._stopped = threading.Condition(), threading.Event()
        self._has_sent: dict[socket.socket, bool] = {}  # Each peer, and whether it sends frames.
        self._newest: dict[_Stream, Received] = {}

    def serve(self) -> None:
        """Until `stop`, or Ctrl-C."""
        for target in (self._accept, *([self._follow_source] if self._source else [])):
            threading.Thread(target=target, daemon=True).start()
        try:
            while work := self._next_frame():
                stream, received = work
                reply = answer(self.detector, received, stream.settings, stream.number)
                self._send(reply, stream.peer)
        finally:
            self.stop()

    def stop(self) -> None:
        with self._changed:
            self._stopped.set()
            for one in (self._listener, *self._has_sent):
                _hang_up(one)
            self._listener.close()
            self._changed.notify()

    def _next_frame(self) -> tuple[_Stream, Received] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._newest or self._stopped.is_set())
            if self._stopped.is_set():
                return None
            longest_waiting = next(iter(self._newest))
            return longest_waiting, self._newest.pop(longest_waiting)

    def _send(self, reply: bytes, sender: socket.socket) -> None:
        """To the sender, and to viewers: the peers that send no frames of their own."""
        with self._changed:
            for peer in (
                one for one, sends in self._has_sent.items() if one is sender or not sends
            ):
                with contextlib.suppress(OSError):
                    # A peer that has stopped reading misses replies, and holds up nobody.
                    if select.select([], [peer], [], 0)[1]:
                        peer.sendall(reply)

    def _accept(self) -> None:
        while not self._stopped.is_set():
            with contextlib.suppress(OSError):
                peer, _ = self._listener.accept()
                threading.Thread(target=self._read, args=[peer, "stored"], daemon=True).start()

    def _follow_source(self) -> None:
        assert self._source
        while not self._stopped.is_set():
            log.info("Waiting for %s.", self.settings.source)
            while not self._stopped.is_set():
                with contextlib.suppress(OSError):
                    self._read(socket.create_connection(self._source), "flipped")
                    break
                self._stopped.wait(_RETRY_SECONDS)
            self._stopped.wait(_RETRY_SECONDS)

    def _read(self, peer: socket.socket, usual_view: str) -> None:
        settings = replace(self.settings, view=self.settings.view or usual_view)
        streams: dict[str, _Stream] = {}
        with peer, peer.makefile("rb") as incoming:
            try:
                with self._changed:
                    if len(self._has_sent) >= _MOST_PEERS:
                        raise InputError(f"{_MOST_PEERS} others are connected")
                    self._has_sent[peer] = False
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                log.info("A peer connected.")
                while received := next_image(incoming):
                    device = received[0]["device_name"]
                    stream = streams.setdefault(device, _Stream(peer, len(streams) + 1, settings))
                    if stream.number > _MOST_STREAMS:
                        raise InputError(f"it sends images under over {_MOST_STREAMS} device names")
                    with self._changed:
                        self._newest[stream], self._has_sent[peer] = received, True
                        self._changed.notify()
                log.info("A peer left.")
            except (InputError, OSError, UnicodeError) as error:
                log.warning("Dropped a peer: %s.", error)
            finally:
                with self._changed:
                    self._has_sent.pop(peer, None)
                    for stream in streams.values():
                        self._newest.pop(stream, None)


def _hang_up(connection: socket.socket) -> None:
    """Unlike closing, this wakes a thread that waits on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--source={text}: must be HOST:PORT, such as 127.0.0.1:18944.")
    return host, int(port)
