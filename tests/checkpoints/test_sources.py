"""What a hub's answer means, asked of a server that the test starts."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

ANSWERS = {"absent": (401, "RepoNotFound"), "gated": (403, "GatedRepo"), "mirrored": (404, ""), "down": (418, "")}
SCRIPT = """
import sys
from headwise.checkpoints.sources import read_config
for name in sys.argv[1:]:
    try:
        read_config(f"someone/{name}")
    except OSError as error:
        print(type(error).__name__, "no such model" in str(error))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = next((answer for name, answer in ANSWERS.items() if name in self.path), (404, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.slow
def test_a_missing_model_is_told_from_a_hub_that_fails(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        environment = {**os.environ, **hub, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run([sys.executable, "-c", SCRIPT, *ANSWERS], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.stdout.splitlines() == ["OSError True"] * 3 + ["ConnectionError False"], done.stderr
