"""Real Ray nodes, in a network namespace that has nothing but loopback.

A Ray head contacts cloud metadata addresses as it starts, even with usage statistics off. So
nothing here starts Ray before `require_sealed` has passed.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

ADDRESS = "127.0.0.1:6379"  # The namespace is new, so every port is free.
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]

_SET_FLAGS, _UP = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_health_check_initial_delay_ms": "0"}
_SETTINGS |= {"RAY_health_check_period_ms": "500", "RAY_enable_worker_prestart": "0"}


def obstacle():
    """Why there can be no such namespace here, or None."""
    if shutil.which("unshare") is None:
        return "the unshare program is not installed"
    check = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    probe = subprocess.run([*UNSHARE, sys.executable, "-c", check], capture_output=True, text=True)
    if probe.returncode:
        return probe.stderr.strip()
    return None if probe.stdout.split() == ["lo"] else f"a new one has {probe.stdout.strip()}"


def require_sealed():
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"]:
        raise RuntimeError(f"refusing to start Ray with the network interfaces {interfaces}")


def raise_loopback():
    require_sealed()
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def family(pid):
    """A process and all its descendants."""
    children = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(path.read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.parent.name))
    found = [pid]
    for member in found:
        found += children.get(member, [])
    return found


def kill(process):
    """As a power cut would."""
    if process.poll() is None:
        for pid in family(process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    process.wait()


def until(condition, what, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"gave up waiting until {what}"
        time.sleep(0.05)
    return result


class Cluster:
    def __init__(self, folder):
        self._folder, self.nodes = Path(folder), []
        # Nodes and drivers inherit these, so the user's own token is neither read nor made.
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(
            RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_TMPDIR=str(folder)
        )

    def add(self, cores, *options):
        """Start a node that is confined to these cores. The first is the head."""
        require_sealed()
        number = len(self.nodes)
        head = ["--head", "--port=6379", "--include-dashboard=false"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options]
        command += [f"--address={ADDRESS}"] if number else head
        command += [f"--num-cpus={len(cores)}", "--object-store-memory=80000000"]
        command += [f"--min-worker-port={20000 + 100 * number}"]
        command += [f"--max-worker-port={20099 + 100 * number}", "--node-ip-address=127.0.0.1"]
        log = self._folder / f"node{number}.log"
        with log.open("w") as output:
            node = subprocess.Popen(
                command,
                stdout=output,
                stderr=output,
                env={**os.environ, **_SETTINGS, "PYTHONUNBUFFERED": "1"},
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )
        self.nodes.append(node)
        until(lambda: node.poll() is not None or "--block" in log.read_text(), "the node is up")
        assert node.poll() is None, log.read_text()
        return node

    def close(self):
        for node in reversed(self.nodes):
            kill(node)
