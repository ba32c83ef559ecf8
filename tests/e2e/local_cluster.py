"""A real Ray cluster of two nodes, in a network with only loopback, as Ray listens on every interface."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

RAY, ADDRESS = Path(sys.executable).with_name("ray"), "127.0.0.1:6379"
# This starts the first process of a new PID namespace, so everything inside ends with it.
UNSHARE = "unshare --user --map-root-user --net --pid --fork --mount-proc --kill-child"


class Cluster(ExitStack):
    """Its nodes see an empty folder in place of `hidden`, as machines with disks of their own would."""

    def __init__(self, hidden):
        super().__init__()
        self._hidden, self.temp = hidden, Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        waiting = "ip link set lo up && echo ready && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        namespaces = self.enter_context(subprocess.Popen([*UNSHARE.split(), "sh", "-c", waiting], **pipes))
        assert namespaces.stdout.readline() == "ready\n", "This system allows no user namespaces."
        (first,) = psutil.Process(namespaces.pid).children()
        self.inside = ["nsenter", "-t", str(first.pid), "--preserve-credentials", "-U", "-n", "-p", "-m"]
        self.environment = os.environ | {
            "RAY_ADDRESS": ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_worker_niceness": "0",  # At Ray's default of 15, workers starve beside the other tests.
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "TMPDIR": str(self.temp),
        }

    def add_node(self, *options):
        """Start a node, and return the process that all of its processes descend from."""
        script = 'mount -t tmpfs none "$0" && exec "$@"'
        common = "--block", "--node-ip-address=127.0.0.1", "--object-store-memory=200000000"
        line = [
            *self.inside,
            "unshare",
            "--mount",
            "sh",
            "-c",
            script,
            self._hidden,
            RAY,
            "start",
            *common,
            *options,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        node = subprocess.Popen(line, env=self.environment | {"PYTHONUNBUFFERED": "1"}, **pipes)
        self.callback(kill, node)
        output = ""
        for text in node.stdout:
            output += text
            if "Ray runtime started" in text:
                return node
        raise AssertionError(output)

    def add_head(self, *options):
        return self.add_node("--head", "--include-dashboard=false", f"--temp-dir={self.temp}", *options)

    def add_worker_node(self, *options):
        return self.add_node(f"--address={ADDRESS}", *options)

    def start(self, *arguments, cwd):
        line = [
            *self.inside,
            "sh",
            "-c",
            'cd "$0" && exec "$@"',
            cwd,
            sys.executable,
            "-m",
            "simbridge",
            *arguments,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(line, env=self.environment, **pipes)

    def run(self, *arguments, cwd):
        with self.start(*arguments, cwd=cwd) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def kill(node):
    """Kill all of a node's processes at once, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(node.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    node.kill()
    node.wait()
    node.stdout.close()
