"""Parameter servers for `sparsemill.torch`: those that run already, or some that are started here."""

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

from . import _native
from ._errors import InputError
from ._inputs import Location, whole_number
from ._process import Child

TOKEN_VARIABLE = "SPARSEMILL_TOKEN"
MAX_SERVERS = 256


class Connection:
    """The way to some servers. It can be pickled, with its token, for the other processes of a job."""

    def __init__(
        self, addresses: Sequence[str], token: str | None, ca: Location | None, plaintext: bool, timeout: float
    ) -> None:
        self.addresses, self.token = list(addresses), token
        self._options = ca, plaintext, timeout
        self._servers: _native.Servers | None = _native.Servers(self.addresses, token, *self._options)
        self._closers: list[Callable[[], object]] = []

    def close(self) -> None:
        """Sends the servers what the tables' caches hold back, and closes the tables."""
        self._servers = None
        with contextlib.ExitStack() as closing:
            while self._closers:
                closing.callback(self._closers.pop(0))

    def _close_with(self, owner: object, close: Callable[[], object]) -> None:
        """`close` runs once: when `owner` is collected, when this closes, or when Python exits."""
        pid = os.getpid()
        # A forked child has a copy of everything, and must close none of it.
        self._closers.append(weakref.finalize(owner, lambda: os.getpid() == pid and close()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type["Connection"], tuple[Any, ...]]:
        return Connection, (self.addresses, self.token, *self._options)

    def __repr__(self) -> str:
        return f"<sparsemill.{type(self).__name__} {self.addresses}>"


def connect(
    addresses: str | Sequence[str],
    *,
    token: str | None = None,
    ca: Location | None = None,
    plaintext: bool = False,
    timeout: float = 10,
) -> Connection:
    """Connects to servers that `sparsemill serve` runs.

    Args:
        addresses: Each server's "host:port". Rows are spread over them by key, so every client, now and later, must
            list the same servers in the same order.
        token: The servers' token. By default it is SPARSEMILL_TOKEN.
        ca: For servers with a certificate, the PEM file of the authority that signed it.
        plaintext: Whether to call servers beyond loopback without encryption.
        timeout: The seconds for which a server may be out of reach.
    """
    addresses = [addresses] if isinstance(addresses, str) else list(addresses)
    if not addresses or len(set(addresses)) < len(addresses):
        raise InputError("addresses must list each server once, and at least one")
    return Connection(addresses, token or os.environ.get(TOKEN_VARIABLE) or None, ca, plaintext, timeout)


class Cluster(Connection):
    """Starts servers on this machine, on loopback and with a new token. They end with `close`, or with this process.

    Args:
        servers: How many.
        dir: A folder in which they keep their tables, across restarts and beyond their memory.
        memory: The most that each server's tables may take, such as "8GiB".
        timeout: As for `connect`.
    """

    def __init__(
        self, servers: int = 1, *, dir: Location | None = None, memory: str | None = None, timeout: float = 10
    ) -> None:
        names = [f"server-{rank}-of-{servers}" for rank in range(whole_number(servers, "servers", 1, MAX_SERVERS))]
        for found in [] if dir is None else Path(dir).glob("server-*-of-*"):
            if found.name not in names:
                raise InputError(f"{dir} has the tables of {found.name.rpartition('-')[2]} servers; start as many")
        token, children = secrets.token_hex(32), list[Child]()
        try:
            for name in names:
                flags = [] if dir is None else [f"--dir={Path(dir, name)}"]
                flags += [] if memory is None else [f"--memory={memory}"]
                children.append(Child(["serve", *flags], os.environ | {TOKEN_VARIABLE: token}))
            super().__init__([address_of(child) for child in children], token, None, False, timeout)
        except BaseException:
            for child in children:
                child.end()
            raise
        readers = [threading.Thread(target=discard_output, args=[child], daemon=True) for child in children]
        for reader in readers:
            reader.start()
        self._close_with(self, lambda: stop(children, readers))


def address_of(child: Child) -> str:
    for event in child.events():
        if event.level == "RESULT":
            return event.message
    child.process.wait()
    raise child.failure()


def discard_output(child: Child) -> None:
    with contextlib.suppress(ValueError):
        for _ in child.events():
            pass


def stop(children: list[Child], readers: list[threading.Thread]) -> None:
    """A server with a folder saves before it exits, and may fail to."""
    statuses = [child.end() for child in children]
    for child, reader, status in zip(children, readers, statuses, strict=True):
        reader.join()
        if status == 1:
            raise child.failure()
