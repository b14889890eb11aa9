"""The chief and workers of a search on several machines, which keras-tuner sets up from environment variables."""

import hashlib
import itertools
import os
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock
import grpc

from keras_condnets.errors import InputError

LOOPBACK, PATIENCE = "127.0.0.1", 600
HOST, PORT, NAME = VARIABLES = ("KERASTUNER_ORACLE_IP", "KERASTUNER_ORACLE_PORT", "KERASTUNER_TUNER_ID")


@dataclass(frozen=True)
class Node:
    """A chief, a worker or, with no `port`, a process that searches alone."""

    host: str = LOOPBACK
    port: int | None = None
    name: str = ""

    @classmethod
    def of(cls, chief: str | int | None, worker: str | int | None) -> Self:
        """From the address to listen on or the one to join, as `[HOST:]PORT`, or else from keras-tuner's variables."""
        if chief is not None and worker is not None:
            raise InputError("A process is either the chief or a worker. Give only one of --chief and --worker.")
        address, name = (chief, "chief") if worker is None else (worker, "")
        if address is None:
            if HOST not in os.environ and PORT not in os.environ:
                return cls()
            address, name = f"{os.environ.get(HOST, '')}:{os.environ.get(PORT, '')}", os.environ.get(NAME, "")
        host, _, port = str(address).rpartition(":")
        if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 2**16:
            raise InputError(f"Expected the chief's address as PORT or HOST:PORT. Received: {address!r}")
        return cls(host or LOOPBACK, int(port), name)

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def is_chief(self) -> bool:
        return "chief" in self.name  # keras-tuner's own rule.

    @property
    def is_worker(self) -> bool:
        return self.port is not None and not self.is_chief

    def wait_for_chief(self) -> None:
        with grpc.insecure_channel(str(self), [("grpc.max_reconnect_backoff_ms", 1000)]) as channel:
            try:
                grpc.channel_ready_future(channel).result(PATIENCE)
            except grpc.FutureTimeoutError:
                raise InputError(f"No chief answered at {self} in {PATIENCE} s. Its search may be over.") from None

    @contextmanager
    def activated(self, folder: Path) -> Iterator[None]:
        """Inside, keras-tuner makes a new tuner this node."""
        before = {key: os.environ[key] for key in VARIABLES if key in os.environ}
        with ExitStack() as stack:
            if self.port is not None:
                name = self.name or _free_name(folder, stack)
                os.environ.update({HOST: self.host, PORT: str(self.port), NAME: name})
            try:
                yield
            finally:
                for key in VARIABLES:
                    os.environ.pop(key, None)
                os.environ.update(before)


def _free_name(folder: Path, stack: ExitStack) -> str:
    """The first name that no live worker of this machine has. So one that replaces a dead worker gets its trial."""
    machine = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]
    for number in itertools.count():
        with suppress(filelock.Timeout):
            stack.enter_context(filelock.FileLock(folder / f".worker-{machine}-{number}.lock", blocking=False))
            break
    return f"worker-{machine}-{number}"
