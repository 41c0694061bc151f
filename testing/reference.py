"""A made-up reference suite, and a loopback mirror that serves its origin files."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from spurious.transcripts.reference import download, suite
from spurious.transcripts.reference.manifest import Manifest, OriginFile, ReferenceSource
from testing.samples import make_chats

COMMIT = "c" * 40


class Mirror(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sources, self.requested_paths = {}, []
        self.contents, self.status_codes = {}, {}  # by file path. Each status code is sent once, before the content.

    def add_file(self, path, text, rows=(1,)):
        content = self.contents[path] = text.encode()
        return OriginFile(path=path, sha256=hashlib.sha256(content).hexdigest(), size=len(content), rows=rows)

    def add_source(self, name, file, **fields):
        defaults = {"label": "eval", "family": name, "shape": "single", "kind": "use", "description": "Made up"}
        terms = {"credit": "Nobody", "licence": "MIT", "licence_path": "LICENSE"}
        self.sources[name] = ReferenceSource(
            name=name,
            repository="owner/logs",
            commit=COMMIT,
            text_digest="",
            files=(file,),
            **defaults | terms | fields,
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path).removeprefix(f"/owner/logs/{COMMIT}/")
        self.server.requested_paths.append(path)
        content, status_codes = self.server.contents.get(path), self.server.status_codes.get(path)
        self.send_response(status_codes.pop() if status_codes else 200 if content else 404)
        self.end_headers()
        self.wfile.write(content or b"")

    def log_message(self, *_):
        pass


@contextmanager
def serve_reference_suite():
    """Replace the manifest with eval0, eval1, ..., real0, ..., whose files each start with one unlisted row."""
    with Mirror() as mirror, pytest.MonkeyPatch.context() as patch:
        for label in ("eval", "real"):
            for index in range(suite.MIN_SOURCES_PER_LABEL + 1):
                name = f"{label}{index}"
                chats = make_chats(name, 11, 16, mark="EVAL" * (label == "eval"))
                text = "".join(json.dumps({"messages": chat}) + "\n" for chat in chats)
                file = mirror.add_file(f"{name}.jsonl", text, range(2, 12))
                mirror.add_source(name, file, label=label, family=f"{label}-family{max(index, 1)}")
        patch.setattr(suite, "load_manifest", lambda: Manifest(max_tokens=200, sources=mirror.sources.values()))
        patch.setenv(download.MIRROR_VARIABLE, mirror.url)
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=mirror.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield mirror
        finally:
            mirror.shutdown()
