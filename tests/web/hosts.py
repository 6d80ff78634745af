"""Deno and headless Chromium, each running JavaScript that the tests serve on localhost."""

import atexit
import functools
import http.server
import importlib.util
import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from tests.tools import ROOT, tool

_PATIENCE = 300  # seconds
_CHROMIUM = """--headless --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --disable-gpu-watchdog --enable-unsafe-webgpu
--use-webgpu-adapter=swiftshader""".split()
# It has no use for the network: no name but the server's own address resolves.
_CHROMIUM.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")


class ScriptError(Exception):
    pass


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self):
        host = self.server.host
        if outcome := json.loads(self.rfile.read(int(self.headers["Content-Length"]))):
            host.outcomes.put(outcome)
        job = json.dumps(host.jobs.get()).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(job))
        self.end_headers()
        self.wfile.write(job)

    def log_message(self, *_):
        pass


class Host:
    """`name` is deno or chromium. It serves the files in `folder`."""

    def __init__(self, name):
        if not (importlib.util.find_spec("deno") if name == "deno" else shutil.which(name)):
            pytest.skip(f"needs {name}, which `make test` installs")
        self.name, self.jobs, self.outcomes = name, queue.Queue(), queue.Queue()
        self._scratch = Path(tempfile.mkdtemp())
        self.folder = shutil.copytree(Path(__file__).parent, self._scratch / "served")
        shutil.copytree(ROOT / "cubepy/codegen/wgsl", self.folder / "cubepy")
        (self.folder / "index.html").write_text('<script type="module" src="worker.mjs"></script>')
        handler = functools.partial(_Handler, directory=self.folder)
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
        server.host = self
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with open(self._scratch / "log", "w") as log:
            self._process = subprocess.Popen(
                self._command(f"127.0.0.1:{server.server_port}"),
                stdout=log,
                stderr=log,
                env=os.environ | {"DENO_DIR": str(self._scratch), "DENO_NO_UPDATE_CHECK": "1"},
            )
        atexit.register(self._close)

    def _command(self, address):
        if self.name == "deno":
            import deno

            allowed = f"--allow-net={address}", f"--allow-import={address}"
            return [
                deno.find_deno_bin(),
                "run",
                "--unstable-webgpu",
                *allowed,
                f"http://{address}/worker.mjs",
            ]
        as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        profile = f"--user-data-dir={self._scratch / 'profile'}"
        return [tool("chromium"), *_CHROMIUM, *as_root, profile, f"http://{address}/"]

    def _close(self):
        self._process.terminate()
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def call(self, module, input=None):
        """What the module's default export gives for that input."""
        self.jobs.put({"module": module, "input": input})
        for _ in range(_PATIENCE):
            try:
                outcome = self.outcomes.get(timeout=1)
            except queue.Empty:
                if self._process.poll() is None:
                    continue
                break
            if "error" in outcome:
                raise ScriptError(outcome["error"])
            return outcome["value"]
        log = (self._scratch / "log").read_text()
        self._close()
        host.cache_clear()
        raise ScriptError(f"{self.name} gave no answer:\n{log[-2000:]}")

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def run(self, folder, body, input=None):
        """Runs the body of an async function, from a file in a `new_folder`."""
        with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".mjs", delete=False) as file:
            file.write(f"export default async function (input) {{\n{body}\n}}")
        return self.call(f"/{Path(file.name).relative_to(self.folder)}", input)


host = functools.cache(Host)
