"""Uploading, against a local server that speaks as much of the Hub's protocol as small files need."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from projects import output_of


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        reply = {}
        if self.path == "/api/repos/create":
            hub.created.append(json.loads(body))
            reply = {"url": f"{hub.address}/me/model"}
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            reply = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            reply = {"commitUrl": f"{hub.address}/me/model/commit/1", "commitOid": "1" * 40}
        self.send_response(hub.status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        self.send_response(200 if self.server.created or not self.server.private else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"id": "me/model", "private": self.server.private}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.address, server.status = f"http://127.0.0.1:{server.server_port}", 200
        server.created, server.files, server.private = [], {}, True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_nothing_is_sent_unless_asked_and_a_failed_upload_can_be_repeated(project, hub):
    online = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": "made-up"}
    output_of(project.start("run", "steps=1", **online))
    assert not hub.created

    hub.status = 403
    assert "To retry: gspo-train" in output_of(project.start("run", "steps=1", "hub.repo=me/model", **online), status=1)
    hub.status = 200
    assert "Uploaded to" in output_of(project.start("run", "steps=1", "hub.repo=me/model", **online))
    assert hub.files == {path.name: path.read_bytes() for path in (project.folder / "run" / "final").iterdir()}
    assert hub.created[-1].get("private") or hub.created[-1]["visibility"] == "private"

    hub.private = False
    assert "exists and is public" in output_of(project.start("other", "hub.repo=me/model", **online), status=2)
    assert not (project.folder / "other").exists()


def test_the_runs_of_a_sweep_do_not_share_a_repository(project, capsys):
    assert project.exit_status("sweep", "-m", "seed=1,2", "hub.repo=me/model") == 2
    assert "overwrite each other" in capsys.readouterr().err


@pytest.mark.parametrize(("repo", "message"), [("me/model", "HF_TOKEN"), ("a/b/c", "hub.repo: ")])
def test_a_missing_token_or_a_bad_name_is_refused_before_training(project, repo, message):
    anonymous = {"HF_TOKEN": "", "HF_TOKEN_PATH": str(project.folder / "none")}
    assert message in output_of(project.start("run", f"hub.repo={repo}", **anonymous), status=2)
    assert not (project.folder / "run").exists()
