"""A store that one process serves over TCP, on the one address that it is given."""

from __future__ import annotations

import contextlib
import os
import socket
import socketserver
import threading
import time
import weakref
from datetime import timedelta
from typing import Any

from torch.distributed._errors import DistNetworkError, DistStoreError
from torch.distributed._stores.store import DEFAULT_TIMEOUT, Store
from torch.distributed._stores.table import Table, framed, read_frame
from torchless.errors import UnsupportedError

_GREETING = b"torchless store 1\n"
_RETRY_SECONDS = 0.05
_ANSWER_SECONDS = 5  # the least time that the server gets for an answer


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.add(self.connection)
        with contextlib.suppress(OSError, EOFError, ValueError):  # the client has left, or is not one of ours
            self.wfile.write(_GREETING)
            if self.rfile.read(len(_GREETING)) != _GREETING:
                return
            while True:
                request = read_frame(self.rfile)  # type: ignore[arg-type]
                try:
                    answer = framed([b"", *self.server.table.answer(request)])
                except (ValueError, OverflowError, DistStoreError) as error:
                    answer = framed([str(error).encode()])
                self.wfile.write(answer)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close, request_queue_size = True, False, socket.SOMAXCONN
    allow_reuse_address = os.name == "posix"  # on Windows it would let two servers share a port

    def __init__(self, host: str, port: int) -> None:
        self.address_family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        super().__init__(address, _Connection)  # type: ignore[arg-type]
        self.table, self.users, self._owner = Table(), 0, os.getpid()
        self.connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        threading.Thread(target=self.serve_forever, args=(_RETRY_SECONDS,), name="TCPStore", daemon=True).start()

    def release(self) -> None:
        self.users -= 1
        if not self.users and os.getpid() == self._owner:
            _shared_servers.pop(self.server_address[1], None)
            self.shutdown()
            for connection in (self.socket, *self.connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)  # forked children hold them too
            self.server_close()


_shared_servers: dict[Any, _Server] = {}  # by port, for `multi_tenant`
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared_servers.clear)


class TCPStore(Store):
    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: timedelta = DEFAULT_TIMEOUT,
        wait_for_workers: bool = True,
        multi_tenant: bool = False,
        master_listen_fd: int | None = None,
        use_libuv: bool = True,
    ) -> None:
        """`use_libuv` chooses between two servers in PyTorch, which behave alike."""
        if master_listen_fd is not None:
            raise UnsupportedError("A TCPStore opens its own socket. Pass port=0 for a free port, and read `.port`")
        if not 0 <= port < 1 << 16:
            raise ValueError(f"A port is a number from 0 to 65535, not {port}")
        self.host, self.port, self._timeout, self._lock = host_name, port, timeout, threading.Lock()
        if is_master:
            self._serve(multi_tenant)
        self._connect()
        if world_size is not None and world_size > 0 and wait_for_workers:
            if self.add("init/", 1) == world_size:
                self.set("init/all", "")
            if is_master:
                self._await_workers(world_size)

    def _serve(self, multi_tenant: bool) -> None:
        try:
            server = (multi_tenant and _shared_servers.get(self.port)) or _Server(self.host, self.port)
        except OSError as error:
            raise DistNetworkError(
                f"Cannot listen on {self.host}:{self.port}: {error.strerror}. "
                "The address must be one of this machine's, and the port must be free."
            ) from error
        self.port = server.server_address[1]
        server.users += 1
        if multi_tenant:
            _shared_servers[self.port] = server
        weakref.finalize(self, server.release).atexit = False

    def _connect(self) -> None:
        seconds = self.timeout.total_seconds() or DEFAULT_TIMEOUT.total_seconds()
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._greet(max(deadline - time.monotonic(), _RETRY_SECONDS))
            except OSError as error:  # the server may not have started yet
                if time.monotonic() > deadline:
                    raise DistNetworkError(
                        f"No store answered at {self.host}:{self.port} in {seconds:g} seconds ({error}). Check that "
                        "the first rank is running, and that it was given an address which this machine can reach."
                    ) from error
                time.sleep(_RETRY_SECONDS)

    def _greet(self, seconds: float) -> None:
        with contextlib.ExitStack() as opened:
            self._socket = opened.enter_context(socket.create_connection((self.host, self.port), seconds))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._answers = opened.enter_context(self._socket.makefile("rb"))
            if not (greeting := self._answers.read(len(_GREETING))):
                raise ConnectionResetError("the connection was closed")
            if greeting != _GREETING:
                raise DistNetworkError(f"{self.host}:{self.port} is in use by a program that is not a torchless store")
            self._socket.sendall(_GREETING)
            weakref.finalize(self, opened.pop_all().close).atexit = False

    def _await_workers(self, world_size: int) -> None:
        try:
            self.wait(["init/all"])
        except DistStoreError:
            arrived, seconds = self.add("init/", 0), self.timeout.total_seconds()
            raise DistStoreError(f"Only {arrived} of {world_size} clients joined in {seconds:g} seconds") from None
        self.delete_key("init/all")

    @property
    def local_address(self) -> str:
        """This machine's address on the way to the server."""
        return self._socket.getsockname()[0]

    def _ask(self, request: list[bytes]) -> list[bytes]:
        waits = float(request[1]) if request[0] in (b"get", b"check") else 0
        with self._lock:
            try:
                self._socket.settimeout(max(waits + _ANSWER_SECONDS, self.timeout.total_seconds()))
                self._socket.sendall(framed(request))
                failure, *answer = read_frame(self._answers)
            except (OSError, EOFError, ValueError, KeyboardInterrupt) as error:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)  # a late answer must not pass for the next one
                if isinstance(error, KeyboardInterrupt):
                    raise
                raise DistNetworkError(
                    f"Lost the store at {self.host}:{self.port}. The process that serves it has ended, or is cut off."
                ) from error
        if failure:
            raise DistStoreError(f"The store refused to {request[0].decode()}: {failure.decode()}")
        return answer

    def clone(self) -> TCPStore:
        return TCPStore(self.host, self.port, timeout=self.timeout)
