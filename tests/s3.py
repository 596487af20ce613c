"""Stand-ins on loopback: a store with the quirks of real ones, and a machine's role."""

import base64
import hashlib
import json
import threading
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class Server(ThreadingHTTPServer):
    """`answer` gives a status, headers and a body, or None to hang up."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        reply = self.server.answer(self.command, self.path, self.headers, self.body())
        if not reply:
            self.close_connection = True
            return
        status, headers, body = reply
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body


def refusal(status, code, **headers):
    body = f"<Error><Code>{code}</Code><Message>The store says no.</Message></Error>"
    return status, {name.replace("_", "-"): v for name, v in headers.items()}, body.encode()


class Store(Server):
    """A proxy in front of moto, which by itself accepts nearly everything."""

    def __init__(self, moto):
        super().__init__()
        self._moto = urlsplit(moto).netloc
        self._part_sizes = defaultdict(dict)
        self.faults = []
        """The answers to the next requests. None hangs up."""
        self.region = "us-east-1"
        self.may_list = True
        self.only_md5 = False
        self.conditions = {}
        """What a write gets for a header: a refusal, or "ignored"."""

    def answer(self, method, path, headers, body):
        if self.faults:
            return self.faults.pop(0)
        if f"/{self.region}/s3/" not in headers["Authorization"]:
            return refusal(301, "PermanentRedirect", x_amz_bucket_region=self.region)
        if method == "HEAD" and "/" not in path.strip("/"):
            status = self._forward(method, path, headers, body)[0] if self.may_list else 403
            return status, {"x-amz-bucket-region": self.region}, b""
        for name, treatment in self.conditions.items():
            if method == "PUT" and name in headers:
                if treatment != "ignored":
                    return treatment
                del headers[name]
        query = dict(parse_qsl(urlsplit(path).query, keep_blank_values=True))
        return (
            self._check_checksums(query, headers, body)
            or self._check_parts(method, query, body)
            or self._forward(method, path, headers, body)
        )

    def _check_checksums(self, query, headers, body):
        md5 = base64.b64encode(hashlib.md5(body).digest()).decode()
        if headers.get("Content-MD5", md5) != md5:
            return refusal(400, "BadDigest")
        if self.only_md5:
            if any("checksum" in name.lower() or "trailer" in name.lower() for name in headers):
                return refusal(501, "NotImplemented")
            if "delete" in query and "Content-MD5" not in headers:
                return refusal(400, "MissingContentMD5")
        return None

    def _check_parts(self, method, query, body):
        """As Cloudflare R2: all parts are of one size, but for a smaller last one."""
        if "partNumber" in query:
            self._part_sizes[query["uploadId"]][int(query["partNumber"])] = len(body)
        elif method == "POST" and "uploadId" in query:
            sizes = [size for _, size in sorted(self._part_sizes[query["uploadId"]].items())]
            if len(set(sizes[:-1])) > 1 or sizes[-1] > sizes[0]:
                return refusal(400, "InvalidPart")
        return None

    def _forward(self, method, path, headers, body):
        del headers["Expect"], headers["Transfer-Encoding"]
        with closing(HTTPConnection(self._moto)) as moto:
            moto.request(method, path, body, dict(headers))
            reply = moto.getresponse()
            kept = {n: v for n, v in reply.getheaders() if n != "Connection"}
            return reply.status, kept, reply.read()


class Role(Server):
    """The service that gives an EC2 machine its role's keys, with a token required (IMDSv2)."""

    def __init__(self):
        super().__init__()
        self.faults = []
        """What the next requests get: a status, or "stall" for no answer."""
        self._closing = threading.Event()

    def __exit__(self, *details):
        self._closing.set()
        super().__exit__(*details)

    def answer(self, method, path, headers, body):
        if self.faults:
            if (fault := self.faults.pop(0)) != "stall":
                return fault, {}, b""
            self._closing.wait()
            return None
        if method == "PUT":
            return 200, {}, b"token"
        if headers["x-aws-ec2-metadata-token"] != "token":
            return 401, {}, b""
        if path.endswith("/security-credentials/"):
            return 200, {}, b"worker"
        keys = {"AccessKeyId": "role", "SecretAccessKey": "dummy", "Token": "dummy"}
        return 200, {}, json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
