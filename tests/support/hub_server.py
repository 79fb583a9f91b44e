"""A server on loopback that implements enough of the Hub's API for the real client."""

import hashlib
import io
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from fairdyn.core.files import compute_file_sha256, compute_git_blob_id

EGRESS_LIMIT_MESSAGE = "You've downloaded 5.1 TB over the last 30 days, compared to your egress allowance of 5 TB."

_CHUNK_BYTES = 4 * 2**20
_REPOSITORY_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)/(refs|revision|tree|resolve)/?([^/]*)/?(.*)")


def read_files(directory, pattern="*"):
    """Return the content of each file that matches `pattern`, by its path relative to `directory`."""
    paths = [path for path in Path(directory).glob(pattern) if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def is_lfs_file(name):
    return name.endswith((".safetensors", ".bin"))


class Blob(NamedTuple):
    """A published file. `content` is bytes, or the path of an LFS file that is too large for memory."""

    content: bytes | Path
    size: int
    etag: str

    @classmethod
    def from_content(cls, name, content):
        if isinstance(content, Path):
            return cls(content, content.stat().st_size, compute_file_sha256(content))
        etag = hashlib.sha256(content).hexdigest() if is_lfs_file(name) else compute_git_blob_id(content)
        return cls(content, len(content), etag)

    def open_stream(self):
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)


class Link:
    """A link of fixed bandwidth that all connections share. Idle time earns no credit."""

    def __init__(self, bytes_per_second):
        self.bytes_per_second = bytes_per_second
        self.busy_intervals = []
        self._lock = threading.Lock()

    def wait_for_slot(self, byte_count):
        with self._lock:
            previous_end = self.busy_intervals[-1][1] if self.busy_intervals else 0
            start = max(time.monotonic(), previous_end)
            self.busy_intervals.append((start, start + byte_count / self.bytes_per_second))
        time.sleep(max(start - time.monotonic(), 0))

    def compute_utilization(self):
        """Return the busy fraction of the time between the first byte and the last."""
        busy_seconds = sum(end - start for start, end in self.busy_intervals)
        return busy_seconds / (self.busy_intervals[-1][1] - self.busy_intervals[0][0])


class HubServer(ThreadingHTTPServer):
    """Repositories, with optional faults and a bandwidth limit for weight files.

    Each entry of `faults` is [method, path pattern, action, remaining count]. The action is an HTTP status, a delay in
    seconds (float), "cut", "corrupt", or, for HEAD, "xet-STATUS": a redirection to Xet storage that returns STATUS.
    """

    daemon_threads = True

    def __init__(self, bytes_per_second=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refs = {}
        self.commits = {}
        self.faults = []
        self.requests = []
        self.plain = {}  # responses by path, outside any repository
        self.token = None
        self.on_download = lambda: None
        self.link = Link(bytes_per_second) if bytes_per_second else None
        self._fault_lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def publish(self, repo, name, files, kind="branches"):
        blobs = {file_name: Blob.from_content(file_name, content) for file_name, content in sorted(files.items())}
        listing = repr((name, [(file_name, blob.etag) for file_name, blob in blobs.items()]))
        commit = hashlib.sha1(listing.encode()).hexdigest()
        self.commits[commit] = blobs
        self.refs.setdefault(repo, {"branches": {}, "tags": {}})[kind][name] = commit

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}

    def list_weight_downloads(self):
        return [path for method, path in self.requests if method == "GET" and is_lfs_file(path)]

    def consume_fault(self, method, path):
        with self._fault_lock:
            for fault in self.faults:
                fault_method, pattern, action, remaining_count = fault
                if fault_method == method and re.search(pattern, path) and remaining_count > 0:
                    fault[3] -= 1
                    return action
        return None

    def server_close(self):
        self.shutdown()
        super().server_close()

    def handle_error(self, *_):
        """Ignore broken connections: tests kill clients during a request."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        fault = hub.consume_fault(self.command, path)
        if isinstance(fault, float):
            time.sleep(fault)
        if isinstance(fault, int):
            self.send_error_status(fault)
        elif path in hub.plain:
            self.send_body(200, hub.plain[path])
        elif xet_route := re.match(r"/(xet-token|xet-storage)/(\d+)", path):
            self.serve_xet(*xet_route.groups())
        else:
            self.serve_repository(path, fault)

    do_HEAD = do_GET

    def serve_xet(self, service, status):
        if service == "xet-storage":
            return self.send_error_status(int(status))
        headers = {
            "X-Xet-Cas-Url": f"{self.server.url}/xet-storage/{status}",
            "X-Xet-Access-Token": "xet-token",
            "X-Xet-Token-Expiration": int(time.time()) + 3600,
        }
        return self.send_body(200, {}, headers)

    def serve_repository(self, path, fault):
        hub = self.server
        route = _REPOSITORY_ROUTE.fullmatch(path)
        is_authorized = hub.token is None or self.headers.get("Authorization") == f"Bearer {hub.token}"
        if not route or route[1] not in hub.refs or not is_authorized:
            return self.send_body(401, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, file_name = route.groups()
        refs = hub.refs[repo]
        if action == "refs":
            return self.send_body(200, describe_refs(refs))
        commit = (refs["branches"] | refs["tags"]).get(revision or "main", revision)
        if commit not in hub.commits:
            return self.send_body(404, headers={"X-Error-Code": "RevisionNotFound"})
        blobs = hub.commits[commit]
        if action == "revision":
            return self.send_body(200, {"id": repo, "sha": commit})
        if action == "tree":
            is_recursive = parse_qs(urlsplit(self.path).query).get("recursive", [""])[0].lower() == "true"
            listed = [describe_file(name, blob) for name, blob in blobs.items() if is_recursive or "/" not in name]
            return self.send_body(200, listed)
        if file_name not in blobs:
            return self.send_body(404, headers={"X-Error-Code": "EntryNotFound"})
        return self.send_file(file_name, blobs[file_name], commit, fault)

    def send_head(self, status, content_length, headers):
        self.send_response(status)
        for name, value in {"Content-Length": content_length, **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_body(self, status, body=b"", headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_head(status, len(content), headers or {})
        if self.command == "GET":
            self.wfile.write(content)

    def send_error_status(self, status):
        headers = {
            402: {"X-Error-Code": "EgressLimitReached", "X-Error-Message": EGRESS_LIMIT_MESSAGE},
            429: {"Retry-After": 1, "RateLimit": '"api";r=0;t=1'},
        }
        self.send_body(status, headers=headers.get(status))

    def send_file(self, name, blob, commit, fault):
        hub = self.server
        hub.on_download()
        status, offset = 200, 0
        headers = {"ETag": f'"{blob.etag}"', "X-Repo-Commit": commit}
        if str(fault).startswith("xet-"):
            headers["X-Xet-Hash"] = blob.etag
            headers["X-Xet-Refresh-Route"] = f"{hub.url}/xet-token/{fault.removeprefix('xet-')}"
        if fault == "corrupt":
            blob = blob._replace(content=blob.content[:-4] + b"\0\0\0\1")
        if requested_range := re.match(r"bytes=(\d+)-", self.headers.get("Range", "")):
            status, offset = 206, int(requested_range[1])
            headers["Content-Range"] = f"bytes {offset}-{blob.size - 1}/{blob.size}"
        remaining_bytes = blob.size - offset
        self.send_head(status, remaining_bytes, headers)
        if self.command == "HEAD":
            return
        if fault == "cut":
            remaining_bytes //= 2
        with blob.open_stream() as stream:
            stream.seek(offset)
            while chunk := stream.read(min(remaining_bytes, _CHUNK_BYTES)):
                if hub.link and is_lfs_file(name):
                    hub.link.wait_for_slot(len(chunk))
                self.wfile.write(chunk)
                remaining_bytes -= len(chunk)


def describe_refs(refs):
    described = {"converts": []}
    for kind, commits in refs.items():
        described[kind] = [
            {"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": commit} for name, commit in commits.items()
        ]
    return described


def describe_file(name, blob):
    entry = {"type": "file", "path": name, "size": blob.size, "oid": blob.etag[:40]}
    if is_lfs_file(name):
        entry["lfs"] = {"oid": blob.etag, "size": blob.size, "pointerSize": 134}
    return entry
