"""Serve a repository in the real Triton while a client runs: serve.py REPOSITORY CLIENT.py [ARG...]

It needs nvidia-pytriton, whose wheel holds the server, and onnxruntime. Run it under `unshare -n`.
"""

import http.client
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))
HOME = PACKAGES / "pytriton/tritonserver"


def install_backends(folder):
    shutil.copytree(HOME / "backends/python", folder / "python")
    stubs = HOME / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", folder / "python")
    (folder / "onnxruntime").mkdir()
    # The server ignores PYTHONPATH.
    preamble = f"import sys; sys.path.insert(0, {str(PACKAGES)!r})\n"
    source = Path(__file__).with_name("backend.py").read_text()
    (folder / "onnxruntime/model.py").write_text(preamble + source)


def wait_until_ready(server):
    while server.poll() is None:
        with suppress(OSError):
            connection = http.client.HTTPConnection("127.0.0.1", 8000)
            connection.request("GET", "/v2/health/ready")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.1)
    sys.exit("Triton did not load the repository")


def main(repository, *client):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as backends:
        install_backends(Path(backends))
        command = [HOME / "bin/tritonserver", "--model-repository", repository]
        command += ["--backend-directory", backends, "--disable-auto-complete-config"]
        command += ["--http-address=127.0.0.1", "--allow-grpc=false", "--allow-metrics=false"]
        environment = {
            "LD_LIBRARY_PATH": str(PACKAGES / "nvidia_pytriton.libs"),
            "PATH": "/usr/bin:/bin",
            "ORT_DISABLE_TELEMETRY": "1",
        }
        with subprocess.Popen(command, env=environment, stdout=sys.stderr) as server:
            try:
                wait_until_ready(server)
                return subprocess.run([sys.executable, *client]).returncode
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
