"""A scripted stand-in for an NDIF API on loopback. It answers jobs without running them."""

import base64
import contextlib
import hashlib
import io
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import zstandard
from nnsight.schema.response import ResponseModel, Status
from websocket import ABNF

DROP, SILENCE = "drop", "silence"
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def deployment(repo_id, *, pinned=True, model_type="llama", **fields):
    return {
        "repo_id": str(repo_id),
        "model_key": f"key of {repo_id} at {fields.get('revision')}",
        "task": "text-generation",
        "deployment_level": "HOT",
        "pinned": pinned,
        "config": json.dumps({"model_type": model_type, "num_hidden_layers": 4}),
        **fields,
    }


class StandIn:
    """`pages` and `script` hold what to answer.

    A page is a JSON value or (status, detail). Each job takes the script's next entry, or else the last:
    a dict of saved values, (status, detail), DROP, SILENCE, or the text of an error.
    """

    def __init__(self):
        packages = {"torch": "2.13.0", "transformers": "5.22.2", "nnsight": "0.8.0"}
        self.pages = {
            "/env": {"python_version": "3.12.9 (main)", "packages": packages},
            "/status": {"deployments": {}},
        }
        self.script = [{"facts": {"dtype": "bfloat16", "heads": 2}}]
        self.requests = []
        self.outcomes = queue.Queue()
        self.closed = threading.Event()
        self._listener = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._listener.standin = self
        self.url = f"http://127.0.0.1:{self._listener.server_port}"
        threading.Thread(target=self._listener.serve_forever, args=(0.01,), daemon=True).start()

    def host(self, *deployments):
        self.pages["/status"] = {"deployments": dict(enumerate(deployments))}

    def close(self):
        self.closed.set()
        self._listener.shutdown()
        self._listener.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/subscribe":
            with contextlib.suppress(OSError, queue.Empty):
                self._subscribe()
        else:
            self._reply(self.server.standin.pages.get(self.path, (404, "Not Found")))

    def do_POST(self):
        standin = self.server.standin
        body = self.rfile.read(int(self.headers["Content-Length"]))
        envelope = json.loads(body.split(b"\r\n")[3])
        standin.requests.append({**envelope, "key": self.headers["ndif-api-key"]})
        outcome = standin.script.pop(0) if len(standin.script) > 1 else standin.script[0]
        standin.outcomes.put(outcome)
        self._reply(outcome if isinstance(outcome, tuple) else {"id": "1", "status": "RECEIVED"})

    def _reply(self, page):
        status, content = (page[0], {"detail": page[1]}) if isinstance(page, tuple) else (200, page)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def _subscribe(self):
        digest = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + _WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(digest).decode())
        self.end_headers()
        self._send(json.dumps({"session_id": "session"}))
        outcome = self.server.standin.outcomes.get(timeout=60)
        if outcome == SILENCE:
            self.server.standin.closed.wait()
        if outcome in (DROP, SILENCE) or isinstance(outcome, tuple):
            return
        for status in (Status.QUEUED, Status.RUNNING, Status.LOG):
            self._send(ResponseModel(id="1", status=status, description="news").model_dump_json())
        if isinstance(outcome, str):
            self._send(ResponseModel(id="1", status=Status.ERROR, description=outcome).model_dump_json())
        else:
            torch.save(outcome, saved := io.BytesIO())
            self._send(
                ResponseModel(id="1", status=Status.COMPLETED, data=zstandard.compress(saved.getvalue())).pickle()
            )

    def _send(self, message):
        opcode, data = (
            (ABNF.OPCODE_TEXT, message.encode()) if isinstance(message, str) else (ABNF.OPCODE_BINARY, message)
        )
        self.wfile.write(ABNF(fin=1, opcode=opcode, mask_value=0, data=data).format())

    def log_message(self, *args):
        pass
