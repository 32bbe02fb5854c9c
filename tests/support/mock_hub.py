"""A Hugging Face hub on localhost, which serves directories to the real client."""

import contextlib
import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from checkpoints import list_files

_ROUTE = re.compile(
    r"(/api/models)?/(?P<repository>[^/]+/[^/]+)(/(?P<action>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<name>.*))?"
)


def compute_commit(directory):
    return hashlib.sha1(str(directory).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, route = self.server, _ROUTE.fullmatch(urlsplit(self.path).path)
        if hub.error_status:
            return self.send(hub.error_status, {})
        if not route or route["repository"] not in hub.repositories:
            return self.send(401, {"X-Error-Code": "RepoNotFound"})
        branches = hub.repositories[route["repository"]]
        directories = branches | {compute_commit(directory): directory for directory in branches.values()}
        if not (directory := directories.get(unquote(route["revision"] or "main"))):
            return self.send(404, {"X-Error-Code": "RevisionNotFound"})
        commit = compute_commit(directory)
        if route["action"] == "tree":
            entries = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in list_files(directory)]
            return self.send(200, {}, json.dumps(entries).encode())
        if route["action"] != "resolve":
            return self.send(200, {}, json.dumps({"id": route["repository"], "sha": commit}).encode())
        if hub.is_gated:
            return self.send(401, {"X-Error-Code": "GatedRepo"})
        body = Path(directory, name := unquote(route["name"])).read_bytes()
        hub.downloaded_names.add(name)
        return self.send(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body)

    do_HEAD = do_GET


class _MockHub(ThreadingHTTPServer):
    request_queue_size = 32
    is_gated, error_status = False, None

    def __init__(self, repositories):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories, self.downloaded_names = repositories, set()


@contextlib.contextmanager
def refuse_connections(monkeypatch):
    """Point huggingface_hub at a port that is bound but not listening."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        yield


@contextlib.contextmanager
def serve_hub(monkeypatch, repositories):
    """Point huggingface_hub at a new server, with an empty cache in ./cache and no token, and yield the server.

    `repositories` maps each name to the directory of each branch. The server records `downloaded_names`, and fails
    according to its attributes `is_gated` and `error_status`.
    """
    with _MockHub(repositories) as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        constants = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(Path("cache").resolve()),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=[0.002]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
