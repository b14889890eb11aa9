"""Predicting on several machines. The chief reads and writes every file, and the workers run the model for it.

Images and tiles go to whichever is idle, so a result does not depend on who computed it, and no folder is shared.
Messages are `.npz` archives: nothing that arrives is run.
"""

import io
import socket
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from keras_condnets.errors import InputError
from keras_condnets.inference.network import KerasNetwork, Network
from keras_condnets.inference.tiling import NO_MARGINS, Margins
from keras_condnets.storage import model_fingerprint
from keras_condnets.types import Array
from keras_condnets.workers import Workers

CHIEF_WAITS, WORKER_WAITS, REPLY_WAITS = 60, 600, 600
"""In seconds: for the workers to start, for the chief to, and for one batch."""
LONGEST_MESSAGE = 2**31 - 1
BROKEN = (OSError, EOFError, ValueError, zipfile.BadZipFile)


class Worker:
    """Stands for the model on another machine. If that fails, the chief's own model takes over.

    Attributes:
        absence: What went wrong, if anything has.
    """

    def __init__(self, local: KerasNetwork, address: str) -> None:
        self.description, self.channels, self.trims = local.description, local.channels, local.trims
        self.absence: str | None = None
        self._local, self._address = local, address
        self._link: Connection | None = None

    def connect(self, deadline: float) -> None:
        while not self._link:
            try:
                self._link = _link(socket.create_connection(_host_and_port(self._address), CHIEF_WAITS))
            except OSError as error:
                if time.monotonic() > deadline:
                    self.absence = f"The worker at {self._address} did not answer, and took no part: {error}"
                    return
                time.sleep(0.2)
        if (reply := self._ask()) and str(reply[0]) != _identity(self._local):
            raise InputError(f"The worker at {self._address} has another model. Give all workers the same one.")

    def __call__(self, images: Array, margins: Margins = NO_MARGINS) -> Array:
        return reply[0] if (reply := self._ask(images, margins)) else self._local(images, margins)

    def with_novelty(self, images: Array, margins: Margins = NO_MARGINS) -> tuple[Array, Array]:
        reply = self._ask(images, margins)
        return (reply[0], reply[1]) if reply else self._local.with_novelty(images, margins)

    def close(self) -> None:
        if self._link:
            self._link.close()
        self._link = None

    def _ask(self, *arrays: Array | Margins) -> list[Array] | None:
        if not self._link:
            return None
        try:
            _send(self._link, *arrays)
            if not self._link.poll(REPLY_WAITS):
                raise TimeoutError(f"No reply in {REPLY_WAITS} seconds")
            return _receive(self._link)
        except BROKEN as error:
            self.absence = f"The worker at {self._address} dropped out, and the others did its part: {error!r}"
            self.close()
            return None


@contextmanager
def joined(network: Network, workers: Workers | None) -> Iterator[list[Worker]]:
    """The chief's workers. They end when the block does."""
    deadline, found = time.monotonic() + CHIEF_WAITS, []
    with ExitStack() as stack:
        for address in workers.addresses[1:] if workers else ():
            found.append(worker := stack.enter_context(closing(Worker(_local(network), address))))
            worker.connect(deadline)
        yield found


def serve(network: Network, workers: Workers) -> int:
    """Run the model for the chief until it is done. Gives the number of images."""
    local, count, address = _local(network), 0, workers.addresses[workers.own]
    try:
        with socket.create_server(_host_and_port(address)) as server:
            server.settimeout(WORKER_WAITS)
            link = _link(server.accept()[0])
    except OSError as error:
        raise InputError(f"This worker waited for the chief at {address} in vain: {error}") from error
    with closing(link), suppress(*BROKEN):
        while True:
            if request := _receive(link):
                _send(link, *(local.with_novelty(*request) if local.scored else [local(*request)]))
                count += len(request[0])
            else:
                _send(link, _identity(local))
    return count


def _local(network: Network) -> KerasNetwork:
    if not isinstance(network, KerasNetwork):
        raise InputError("Only a Keras model can be divided among workers. A server divides its own work.")
    return network


def _identity(network: KerasNetwork) -> str:
    """Not of its output, which differs between processors by rounding."""
    return model_fingerprint(network.description, network.model.get_weights(), network.summary_digest)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) >= 2**16:
        raise InputError(f"Expected each address in TF_CONFIG as host:port. Received: {address!r}")
    return host, int(port)


def _link(connected: socket.socket) -> Connection:
    connected.settimeout(None)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(connected.detach())


def _send(link: Connection, *arrays: Any) -> None:
    np.savez(message := io.BytesIO(), *arrays)
    link.send_bytes(message.getbuffer())


def _receive(link: Connection) -> list[Array]:
    with np.load(io.BytesIO(link.recv_bytes(LONGEST_MESSAGE))) as archive:
        return list(archive.values())
