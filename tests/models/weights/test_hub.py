"""Downloads from a hub on loopback that is slow, busy or gated."""

import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from vit2d.models import InputError
from vit2d.models.weights.sources import hub

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"the same again"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        state.requests.append(self.path)
        if state.is_silent:
            state.released.wait(30)
        elif state.refusals:
            self.answer(state.refusals.pop(0), b"{}")
        elif "/resolve/" in self.path and state.is_gated:
            self.answer(401, b"{}", {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in self.path:
            name = self.path.rpartition("/")[2]
            self.answer(200, FILES[name], {"ETag": sha1(FILES[name]).hexdigest(), "X-Repo-Commit": state.commit})
        elif "/tree/" in self.path:
            entries = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()]
            self.answer(200, json.dumps(entries).encode())
        else:
            described = {"id": "lab/vit", "sha": state.commit, "siblings": [{"rfilename": name} for name in FILES]}
            self.answer(200, json.dumps(described).encode())

    do_HEAD = do_GET

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    state = SimpleNamespace(
        commit="a" * 40, requests=[], refusals=[], is_silent=False, is_gated=False, released=threading.Event()
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        listening.state = state
        threading.Thread(target=listening.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{listening.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "_TIMEOUT_SECONDS", 1)
        monkeypatch.setattr(hub, "_PAUSES", (0, 0))
        yield state
        state.released.set()
        listening.shutdown()


def download(revision=None):
    return hub.download("lab/vit", "lab/vit", revision)


def test_cached_files_print_nothing_and_a_new_commit_is_fetched(server, capfd):
    first = download()
    assert {path.name for path in first.iterdir()} == {"config.json", "model.safetensors"}
    capfd.readouterr()
    assert download() == first
    assert capfd.readouterr() == ("", "")
    server.commit = "b" * 40
    assert download().name == server.commit
    server.requests.clear()
    assert download("a" * 40) == first
    assert not server.requests


def test_a_silent_hub_gives_way_to_the_cache(server):
    server.is_silent = True
    with pytest.raises(InputError, match=r"did not give it: .*timed out"):
        download()
    server.is_silent = False
    first = download()
    server.is_silent = True
    assert download() == first


def test_a_busy_hub_is_asked_again_but_not_for_ever(server):
    server.refusals = [503] * 3
    with pytest.raises(InputError, match="503"):
        download()
    server.refusals = [503]
    assert (download() / "model.safetensors").read_bytes() == b"weights"


def test_a_gated_model_is_called_gated(server):
    server.is_gated = True
    with pytest.raises(InputError, match=r"gated: ask for access at .*lab/vit, then log in"):
        download()
