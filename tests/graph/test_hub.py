"""Downloads of a text model from a mock of the Hugging Face hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.graph.sentence_model.variants import DIRECTORY, POOLING, TEXTS, VARIANTS, write_variant

REPOSITORY, COMMIT, VARIANT = "example/model", "1" * 40, "module chain"
PROGRAM = f"""
import json, sys, time
time.sleep = lambda _: None  # the hub's client waits between retries
from nodekin_graph.errors import InputError
from nodekin_graph.features.text_model import TextModel
try:
    print(json.dumps(TextModel.from_name({REPOSITORY!r}).embed_texts({TEXTS!r}).tolist()))
except InputError as error:
    print(json.dumps(str(error)))
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        status = next((code for pattern, code in self.server.status_by_path.items() if pattern in path), 200)
        if "/tree/" in path:
            entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
            body = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode()
        else:
            body = files[path.partition(f"/{COMMIT}/")[2]]
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def embed_from_hub(tmp_path):
    """Yields a function that returns the vectors or the error message, with some paths failing."""
    source_directory = write_variant(tmp_path / "source", **VARIANTS[VARIANT])
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {
            str(path.relative_to(source_directory)): path.read_bytes()
            for path in source_directory.rglob("*.*")
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        environment |= {"HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}

        def embed_texts(status_by_path, **variables):
            server.status_by_path = status_by_path
            return json.loads(
                subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment | variables)
            )

        yield embed_texts
        server.shutdown()


def assert_expected_vectors(actual):
    assert not isinstance(actual, str), actual
    np.testing.assert_allclose(
        actual, json.loads((DIRECTORY / "expected.json").read_text())[VARIANT], atol=2e-5
    )


@pytest.mark.parametrize(("file_name", "status"), [(POOLING, 503), ("sentence_bert_config.json", 403)])
def test_a_failed_config_download_is_an_error_until_a_retry_succeeds(embed_from_hub, file_name, status):
    message = embed_from_hub({file_name: status})
    assert str(status) in message
    assert file_name in message
    assert "download failed" in embed_from_hub({"/": 503})  # the partial snapshot is not used
    assert_expected_vectors(embed_from_hub({}))


def test_a_cached_model_is_used_offline_only_with_its_file_list(embed_from_hub, tmp_path):
    assert_expected_vectors(embed_from_hub({}))
    assert_expected_vectors(embed_from_hub({"/": 503}, HF_HUB_OFFLINE="1"))
    [file_list] = tmp_path.glob(".cache/huggingface/hub/*/trees/*.json")
    file_list.unlink()
    assert "may be incomplete" in embed_from_hub({"/": 503})


def test_a_download_needs_no_home_directory(embed_from_hub, tmp_path):
    assert_expected_vectors(embed_from_hub({}, HOME=os.devnull, TMPDIR=str(tmp_path)))
