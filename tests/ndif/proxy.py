"""A loopback proxy that measures and disturbs the traffic between an nnsight client and the server."""

import contextlib
import http.client
import json
import re
import select
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

# The JSON form field of POST /request. It comes before the binary part.
DATA_FIELD = re.compile(rb'; name="data"\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]*)')
# Fixed, since a run folder repeats its splice checks for every new host.
PORT = 8002
REWRITTEN_HEADERS = {"connection", "content-length", "transfer-encoding"}


class Proxy:
    """Use as a context manager, and give the client `url` as its host.

    Jobs are numbered from 1, and rejected ones do not count. The byte counts cover HTTP bodies and
    websocket traffic, but not results that the client fetches straight from the object store.
    """

    def __init__(self, server_url: str, sandboxed: bool):
        self.sandboxed = sandboxed
        self.jobs = self.bytes_up = self.bytes_down = self.timeouts = 0
        self.drop_websocket_at_job: int | None = None
        self.on_job: Callable[[int], None] | None = None
        self.reject: tuple[int, str] | None = None
        parts = urlsplit(server_url)
        self._upstream = (parts.hostname, parts.port)
        self._tunnels: set[_Tunnel] = set()
        self._lock = threading.Lock()

    def __enter__(self):
        self._listener = ThreadingHTTPServer(("127.0.0.1", PORT), _Handler)
        self._listener.proxy = self
        self.url = f"http://127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._listener.shutdown()
        self._listener.server_close()
        for tunnel in self._tunnels.copy():
            tunnel.cut()

    def _add(self, counter: str, amount: int) -> int:
        with self._lock:
            setattr(self, counter, getattr(self, counter) + amount)
            return getattr(self, counter)


class _Tunnel:
    """One websocket, relayed as plain bytes."""

    def __init__(self, client: socket.socket, server: socket.socket):
        self.client, self.server = client, server
        self.greeting = b""  # The start of the server's side, which names the session.
        self.muted = False

    def relay(self, proxy: Proxy) -> None:
        while True:
            for source in select.select([self.client, self.server], [], [])[0]:
                if not (chunk := source.recv(1 << 16)):
                    return
                if source is self.client:
                    proxy._add("bytes_up", len(chunk))
                    self.server.sendall(chunk)
                elif not self.muted:
                    self.greeting = (self.greeting + chunk)[:4096]
                    proxy._add("bytes_down", len(chunk))
                    proxy._add("timeouts", chunk.count(b"exceeded the execution timeout"))
                    self.client.sendall(chunk)

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.proxy: Proxy = self.server.proxy
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.proxy._add("bytes_up", len(body))
        if self.proxy.reject and path in ("/request", "/whoami"):
            status, detail = self.proxy.reject
            self._reply(status, [("Content-Type", "application/json")], json.dumps({"detail": detail}).encode())
        elif path == "/subscribe":
            self._subscribe()
        elif path == "/request" and self.command == "POST":
            self._submit(body)
        else:
            self._forward(body)

    do_POST = do_GET

    def _submit(self, body: bytes) -> None:
        proxy = self.proxy
        job = proxy._add("jobs", 1)
        if proxy.on_job:
            proxy.on_job(job)
        field = DATA_FIELD.search(body)
        data = json.loads(field[1])
        if proxy.sandboxed:
            rewritten = json.dumps(data | {"trusted": False}).encode()
            body = body[: field.start(1)] + rewritten + body[field.end(1) :]
        doomed = []
        if job == proxy.drop_websocket_at_job and (session := data.get("session_id")):
            doomed = [tunnel for tunnel in proxy._tunnels.copy() if session.encode() in tunnel.greeting]
        for tunnel in doomed:
            tunnel.muted = True  # A quick job must not deliver its result before the cut.
        self._forward(body)
        for tunnel in doomed:
            tunnel.cut()

    def _forward(self, body: bytes) -> None:
        headers = {k: v for k, v in self.headers.items() if k.lower() not in REWRITTEN_HEADERS}
        # While the server is down, hang up: an error status would be one that it never sent.
        with (
            contextlib.suppress(OSError, http.client.HTTPException),
            contextlib.closing(http.client.HTTPConnection(*self.proxy._upstream)) as connection,
        ):
            connection.request(self.command, self.path, body or None, headers)
            response = connection.getresponse()
            self._reply(response.status, response.getheaders(), response.read())

    def _reply(self, status: int, headers: list[tuple[str, str]], body: bytes) -> None:
        self.proxy._add("bytes_down", len(body))
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in REWRITTEN_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _subscribe(self) -> None:
        lines = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
        with contextlib.suppress(OSError), socket.create_connection(self.proxy._upstream) as server:
            server.sendall("\r\n".join(lines).encode("latin-1"))
            tunnel = _Tunnel(self.connection, server)
            self.proxy._tunnels.add(tunnel)
            try:
                tunnel.relay(self.proxy)
            finally:
                self.proxy._tunnels.discard(tunnel)
