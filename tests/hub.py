"""A stand-in for the Hugging Face Hub on loopback, with plain files under /web and with faults."""

import base64
import hashlib
import json
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_secrettoken"
SIGNATURE = "secretsignature"


@dataclass
class Repo:
    private: bool = False
    gated: bool = False
    history: list = field(default_factory=lambda: [{}])
    """The files after each commit."""

    @property
    def files(self):
        return self.history[-1]

    @property
    def sha(self):
        return f"{len(self.history):040x}"

    def at(self, revision):
        return self.files if revision == "main" else self.history[int(revision, 16) - 1]

    def commit(self, changes):
        self.history.append({p: c for p, c in (self.files | changes).items() if c is not None})


class Hub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.lfs, self.web = {}, {}, {}
        self.page_size = 3
        self.serves_ranges = True
        self.requests = Counter()
        self.faults = {}
        """By route, what the next requests meet.

        A status, or one with its headers: the request has no effect. "lands": it has its effect,
        and the answer is 504. "drop": half of the answer. "stall": no answer. None: no fault.
        """
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add(self, name, files, **options):
        self.repos[name] = Repo(**options)
        self.repos[name].commit(files)
        return self.repos[name]

    def handle_error(self, request, address):
        """Clients hang up in mid-file on purpose."""


_API = r"/api/datasets/([^/]+/[^/]+)"
_ROUTES = {
    "create": "/api/repos/create",
    "validate": "/api/validate-yaml",
    "tree": _API + r"/tree/([^/]+)/?(.*)",
    "paths": _API + r"/paths-info/(.+)",
    "preupload": _API + r"/preupload/(.+)",
    "commit": _API + r"/commit/(.+)",
    "xet_token": _API + r"/xet-write-token/(.+)",
    "info": _API + r"(?:/revision/(.+))?",
    "batch": r"/datasets/(.+)\.git/info/lfs/objects/batch",
    "resolve": r"/datasets/([^/]+/[^/]+)/resolve/([^/]+)/(.+)",
    "put": r"/lfs/(.+)",
    "xorb": r"/v1/xorbs/(.+)",
    "xet": r"/v\d/(.+)",
    "web": r"/web/(.+)",
}
_WITHOUT_REPO = ("create", "validate", "put", "xorb", "xet", "web")


def _is_lfs(path):
    return path.endswith((".npy", ".parquet", ".gz"))


def _entry(path, content):
    oid = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    entry = {"type": "file", "path": path, "size": len(content), "oid": oid}
    return entry | ({"lfs": lfs} if _is_lfs(path) else {})


def _oid(path, content):
    entry = _entry(path, content)
    return entry.get("lfs", entry)["oid"]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def dispatch(self):
        hub, url = self.server, urlsplit(self.path)
        self.query = parse_qs(url.query)
        self.body = self.read_body()
        route, match = next((r, m) for r, p in _ROUTES.items() if (m := re.fullmatch(p, url.path)))
        arguments = [unquote(group or "") for group in match.groups()]
        hub.requests[route] += 1
        self.fault = hub.faults[route].pop(0) if hub.faults.get(route) else None
        if self.fault == "stall":
            return self.rfile.read()  # Until the client hangs up.
        if self.fault == 429:
            return self.send(429, {}, {"RateLimit": '"api";r=0;t=77'})
        if isinstance(self.fault, int):
            return self.send(self.fault, {})
        if isinstance(self.fault, tuple):
            return self.send(self.fault[0], {}, self.fault[1])
        if route in _WITHOUT_REPO:
            return getattr(self, route)(*arguments)
        repo, is_owner = hub.repos.get(arguments[0]), TOKEN in self.headers.get("Authorization", "")
        if not repo or (repo.private and not is_owner):
            return self.refuse(404 if is_owner else 401, "RepoNotFound")
        if repo.gated and route == "resolve" and not is_owner:
            return self.refuse(401, "GatedRepo")
        return getattr(self, route)(repo, *arguments[1:])

    do_GET = do_POST = do_PUT = dispatch

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def send(self, status, content, headers=()):
        status = 504 if self.fault == "lands" else status
        if status >= 500:  # From a gateway, which knows no JSON.
            content = b"<html>Try again</html>"
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
            headers = {"Content-Type": "application/json"} | dict(headers)
        self.send_response(status)
        usual = {"Content-Length": len(content), "RateLimit": '"api";r=900;t=288'}
        for name, value in (usual | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if self.fault == "drop" else content)

    def refuse(self, status, code):
        self.send(status, {"error": code}, {"X-Error-Code": code})

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(name, Repo(private=private))
        self.send(status, {"url": f"{self.server.url}/datasets/{name}"})

    def validate(self):
        self.send(200, {})

    def info(self, repo, revision):
        if revision not in ("", "main") and len(revision) != 40:
            return self.refuse(404, "RevisionNotFound")
        sha = revision if len(revision) == 40 else repo.sha
        return self.send(
            200, {"id": "x/y", "sha": sha, "private": repo.private, "gated": repo.gated}
        )

    def tree(self, repo, revision, folder):
        files = [
            f for f in sorted(repo.at(revision).items()) if f[0].startswith(folder and f"{folder}/")
        ]
        if folder and not files:
            return self.refuse(404, "EntryNotFound")
        first = int(self.query.get("cursor", [0])[0])
        last = first + self.server.page_size
        link = f'<{self.server.url}{urlsplit(self.path).path}?cursor={last}>; rel="next"'
        page = [_entry(*file) for file in files[first:last]]
        return self.send(200, page, {"Link": link} if last < len(files) else {})

    def paths(self, repo, revision):
        files, asked = repo.at(revision), parse_qs(self.body.decode())["paths"]
        self.send(200, [_entry(path, files[path]) for path in asked if path in files])

    def preupload(self, repo, revision):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if _is_lfs(path) else "regular" for path in paths}
        files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        for file in files:
            if file["path"] in repo.files:
                file["oid"] = _oid(file["path"], repo.files[file["path"]])
        self.send(200, {"files": files})

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        for one in objects:
            if one["oid"] not in self.server.lfs:
                href = f"{self.server.url}/lfs/{one['oid']}?Signature={SIGNATURE}"
                one["actions"] = {"upload": {"href": href}}
        self.send(200, {"objects": objects})

    def put(self, oid):
        assert hashlib.sha256(self.body).hexdigest() == oid
        self.server.lfs[oid] = self.body
        self.send(200, b"")

    def xet_token(self, repo, revision):
        expiry = int(time.time()) + 3600
        self.send(200, {"casUrl": self.server.url, "accessToken": "xet", "exp": expiry})

    def xorb(self, name):
        """Xet's chunks are taken and not kept, so what it uploads cannot be committed."""
        self.send(200, {"was_inserted": True})

    def xet(self, path):
        self.send(*((200, {"result": 1}) if self.path == "/v1/shards" else (404, {})))

    def commit(self, repo, revision):
        changes = {}
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                changes[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                changes[value["path"]] = self.server.lfs[value["oid"]]
            elif line["key"] == "deletedFile":
                if value["path"] not in repo.files:
                    return self.refuse(404, "EntryNotFound")
                changes[value["path"]] = None
        repo.commit(changes)
        url = f"{self.server.url}/datasets/x/y/commit/{repo.sha}"
        return self.send(200, {"commitUrl": url, "commitOid": repo.sha})

    def resolve(self, repo, revision, path):
        self.file(repo.at(revision).get(path))

    def web(self, name):
        if self.query.get("Signature") != [SIGNATURE]:
            return self.send(403, {})
        return self.file(self.server.web.get(name + self.query.get("id", [""])[0]))

    def file(self, content):
        if content is None:
            return self.refuse(404, "EntryNotFound")
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not asked or not self.server.serves_ranges:
            return self.send(200, content, headers)
        first, last = int(asked[1]), int(asked[2] or len(content) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
        return self.send(206, content[first : last + 1], headers)
