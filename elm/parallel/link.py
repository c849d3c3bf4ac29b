"""A TCP connection from process 0 to each other process.

Collectives cannot do this job: one that waits for an idle server times out, and one with a dead host may never return.
"""

import hmac
import json
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from queue import SimpleQueue

import jax
import numpy as np
from jax._src.distributed import global_state

from elm.errors import ElmError
from elm.parallel.hosts import from_primary, is_loopback, is_primary

_FRAME = struct.Struct("!BQ")
_NUMBER = struct.Struct("!I")
_INVITATION_BYTES = 512
_PULSE_SECONDS = 0.25


class Kind(IntEnum):
    PULSE = 0
    STOP = 1
    """A follower asks process 0 to finish its work."""
    ORDER = 2
    END = 3
    """Process 0 has finished. A text says why it failed, if it did."""
    LOST = 4


class Link:
    """Messages and heartbeats between hosts. `on_loss` is called once, and it and `on_stop` run on any thread."""

    def __init__(
        self,
        peers: dict[int, socket.socket],
        silence_seconds: float,
        on_loss: Callable[[str], object],
        on_stop: Callable[[], object] = lambda: None,
    ) -> None:
        self.lost = threading.Event()
        self.inbox: SimpleQueue[tuple[Kind, bytearray]] = SimpleQueue()
        self._peers, self._silence_seconds, self._on_loss, self._on_stop = peers, silence_seconds, on_loss, on_stop
        self._sending = {number: threading.Lock() for number in peers}
        self._first_loss = threading.Lock()
        self._pulse, self._has_ended = Kind.PULSE, False
        self._readers = [threading.Thread(target=self._read, args=[number], daemon=True) for number in peers]

    def start(self) -> None:
        for (number, peer), reader in zip(self._peers.items(), self._readers, strict=True):
            peer.settimeout(self._silence_seconds)
            reader.start()
            threading.Thread(target=self._send_pulses, args=[number], daemon=True).start()

    @property
    def is_failing(self) -> bool:
        """True from the first sign of a loss. `lost` is set once that has been reported."""
        return self._first_loss.locked()

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        for number in self._peers:
            self._send_to(number, kind, payload)

    def ask_to_stop(self) -> None:
        """Ask process 0 to stop. This takes no lock, so a signal handler may call it."""
        self._pulse = Kind.STOP

    def end(self, failure: str = "") -> None:
        """The followers hang up first, as a reset could overtake this last message."""
        self._has_ended = True
        self.send(Kind.END, failure.encode(errors="replace"))
        for reader in self._readers:
            reader.join(self._silence_seconds)

    def lose(self, cause: str, absent: int | None = None) -> None:
        """Give up, and tell all but the `absent` process why."""
        if self._has_ended or not self._first_loss.acquire(blocking=False):
            return
        for number in self._peers.keys() - {absent}:
            self._send_to(number, Kind.LOST, cause.encode(errors="replace"))
        self._on_loss(cause)
        self.lost.set()

    def _send_to(self, number: int, kind: Kind, payload: bytes = b"") -> None:
        try:
            with self._sending[number]:
                self._peers[number].sendall(_FRAME.pack(kind, len(payload)) + payload)
        except TimeoutError:
            self.lose(f"Process {number} has taken no data for {self._silence_seconds:g} seconds.", number)
        except OSError:
            pass  # The reader finds the connection broken too, after any last message.

    def _send_pulses(self, number: int) -> None:
        while not (self._has_ended or self.lost.is_set()):
            self._send_to(number, self._pulse)
            time.sleep(_PULSE_SECONDS)

    def _read(self, number: int) -> None:
        with self._peers[number] as peer:
            try:
                while not self._dispatch(number, *_read_frame(peer)):
                    pass
            except TimeoutError:
                self.lose(f"Process {number} has been silent for {self._silence_seconds:g} seconds.", number)
            except OSError:
                self.lose(f"Process {number} has died.", number)

    def _dispatch(self, number: int, kind: Kind, payload: bytearray) -> bool:
        """Handle a message, and return whether it was the peer's last."""
        if kind == Kind.STOP:
            self._on_stop()
        elif kind == Kind.LOST:
            self.lose(payload.decode(), number)
        elif kind != Kind.PULSE:
            self._has_ended = kind == Kind.END
            self.inbox.put((kind, payload))
        return kind in (Kind.END, Kind.LOST)


def connect_hosts(timeout_seconds: float) -> dict[int, socket.socket]:
    """Return a socket for each peer, by process number. Every host must call this at the same point."""
    try:
        peers = _invite(timeout_seconds) if is_primary() else {0: _answer(timeout_seconds)}
    except OSError as error:
        raise ElmError(
            f"The processes could not connect: {error}. No firewall may block the TCP ports of process 0."
        ) from error
    for peer in peers.values():
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peers


def admit_followers(
    listener: socket.socket, token: bytes, count: int, timeout_seconds: float
) -> dict[int, socket.socket]:
    """A connection that does not begin with the token is dropped."""
    peers: dict[int, socket.socket] = {}
    listener.settimeout(timeout_seconds)
    while len(peers) < count:
        peer = listener.accept()[0]
        peer.settimeout(timeout_seconds / 4)
        with suppress(OSError):
            if hmac.compare_digest(_read_exactly(peer, len(token)), token):
                peers[_NUMBER.unpack(_read_exactly(peer, _NUMBER.size))[0]] = peer
                continue
        peer.close()
    return peers


def _invite(timeout_seconds: float) -> dict[int, socket.socket]:
    """Accept the followers. The port is open only until all have connected."""
    host, token = _local_address(), secrets.token_hex(16)
    if is_loopback(host):
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    elif socket.has_dualstack_ipv6():
        listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        listener = socket.create_server(("", 0))
    with listener:
        invitation = json.dumps([host, listener.getsockname()[1], token]).encode()
        from_primary(np.frombuffer(invitation.ljust(_INVITATION_BYTES), np.uint8))
        return admit_followers(listener, token.encode(), jax.process_count() - 1, timeout_seconds)


def _answer(timeout_seconds: float) -> socket.socket:
    host, port, token = json.loads(from_primary(np.zeros(_INVITATION_BYTES, np.uint8)).tobytes())
    peer = socket.create_connection((host, port), timeout_seconds)
    peer.sendall(token.encode() + _NUMBER.pack(jax.process_index()))
    return peer


def _local_address() -> str:
    host, _, port = str(global_state.coordinator_address).rpartition(":")
    host = host.strip("[]")
    if global_state.process_id == 0:
        return host
    # TPUs number their processes by topology, so the coordinator may be another. This picks a route and sends nothing.
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _read_frame(peer: socket.socket) -> tuple[Kind, bytearray]:
    kind, size = _FRAME.unpack(_read_exactly(peer, _FRAME.size))
    return Kind(kind), _read_exactly(peer, size)


def _read_exactly(peer: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := peer.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return data
