"""A loopback HTTP server that can misbehave."""

import hashlib
import re
import select
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server:
    """Serves `files`. Each request for a path first takes one item from `faults[path]`:

    a status, ("redirect", url), ("cut", bytes), ("stall", bytes), ("whole",) to ignore Range,
    ("reply", status, headers), ("endless",) for a body that never ends, or ("held", event) to
    wait before the reply. It is a package index too: uploads appear under /simple/.
    """

    def __init__(self, tls=None):
        self.files = {}
        self.headers = {}
        self.faults = defaultdict(list)
        self.requests = []
        self.uploads = []
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def publish(self, name, body):
        """Add a wheel or an sdist to the index."""
        self.files[f"/files/{name}"] = body
        page = f"/simple/{name.split('-')[0].replace('_', '-')}/"
        link = f'<a href="/files/{name}#sha256={hashlib.sha256(body).hexdigest()}">{name}</a>\n'
        self.files[page] = self.files.get(page, b"") + link.encode()
        self.headers[page] = {"Content-Type": "text/html"}

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        owner = self.server.owner
        path = unquote(urlsplit(self.path).path)
        owner.requests.append((self.path, self.headers))
        fault = owner.faults[path].pop(0) if owner.faults[path] else (None,)
        if isinstance(fault, int):
            fault = ("reply", fault, {})
        elif fault[0] == "redirect":
            fault = ("reply", 302, {"Location": fault[1]})
        elif fault[0] == "held":
            fault[1].wait(60)
        if fault[0] == "reply":
            return self._start(fault[1], 0, fault[2])
        if fault[0] == "endless":
            return self._send_forever()
        if path not in owner.files:
            return self._start(404, 0, {})
        body, status, headers = owner.files[path], 200, dict(owner.headers.get(path, {}))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and fault[0] != "whole":
            start, end = int(wanted[1]), min(int(wanted[2] or len(body)) + 1, len(body))
            if start >= len(body):
                return self._start(416, 0, {"Content-Range": f"bytes */{len(body)}"})
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
            body, status = body[start:end], 206
        self._start(status, len(body), headers)
        if self.command == "GET":
            self.wfile.write(body[: fault[1]] if fault[0] in ("cut", "stall") else body)
        if fault[0] == "stall":
            owner.closing.wait(10)
        return None

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy, open a tunnel to another server on this machine."""
        self.server.owner.requests.append((self.path, self.headers))
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self._start(200, 0, {})
            other = {self.connection: far, far: self.connection}
            with suppress(OSError):
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    def do_POST(self):
        """Take an upload. As real indexes do, refuse a file that is there already."""
        owner, body = self.server.owner, self.rfile.read(int(self.headers["Content-Length"]))
        header = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
        (file,) = (part for part in message_from_bytes(header + body).walk() if part.get_filename())
        owner.uploads.append(name := file.get_filename())
        is_new = f"/files/{name}" not in owner.files
        if is_new:
            owner.publish(name, file.get_payload(decode=True))
        self._start(200 if is_new else 409, 0, {})

    def _send_forever(self):
        self.send_response(200)
        self.end_headers()
        with suppress(OSError):
            while not self.server.owner.closing.is_set():
                self.wfile.write(bytes(65536))

    def _start(self, status, length, headers):
        self.send_response(status)
        for key, value in {"Content-Length": length, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
