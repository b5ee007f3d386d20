"""A real `llama-server` on loopback."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def llama_server(program, file):
    """Yields a function that posts to a route."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def post(route, **body):
        with DIRECT.open(f"http://127.0.0.1:{port}{route}", json.dumps(body).encode() if body else None) as answer:
            return json.load(answer)

    post.url = f"http://127.0.0.1:{port}"
    command = [program("llama-server"), "-m", file, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "--jinja"]
    with Path("server.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, Path("server.log").read_text()
                with suppress(OSError):
                    post("/health")
                    break
                time.sleep(0.1)
            yield post
        finally:
            process.kill()
