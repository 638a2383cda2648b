"""A real PostgreSQL server on loopback, which the tests start and stop themselves."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import os
import pwd
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

PASSWORD = "s3cret-Pa55"


def _programs() -> Path:
    on_path = shutil.which("initdb")
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    found = [*debian, *([Path(on_path)] if on_path else [])]
    if not found:
        pytest.skip("PostgreSQL's server programs (initdb, postgres) are not installed")
    return found[0].parent


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self) -> None:
        self._programs = _programs()
        pytest.importorskip("psycopg")
        self.folder = Path(tempfile.mkdtemp(prefix="tunebook-postgres-"))
        self.account = {}
        self._names = (f"test{number}" for number in itertools.count())
        self._process = None
        self.port = free_port()
        (self.folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (self.folder, self.folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        atexit.register(self._remove)
        options = "-D data -U tester --pwfile password -A md5 -E UTF8 --locale C -N --wal-segsize 1"
        subprocess.run(
            [self._programs / "initdb", *options.split()],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **self.account,
        )
        self.start()

    def url(self, database: str) -> str:
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self) -> str:
        import psycopg

        name = next(self._names)
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self, largest_file: int | None = None) -> None:
        import psycopg

        # The operating system keeps what a killed server wrote, so fsync only costs time here.
        options = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        limits = largest_file, largest_file
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [self._programs / "postgres", *options],
                cwd=self.folder,
                stderr=log,
                preexec_fn=largest_file
                and (lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)),
                **self.account,
            )
        while self._process.poll() is None:
            try:
                psycopg.connect(self.url("postgres")).close()
                return
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError((self.folder / "log").read_text())

    def crash(self) -> None:
        """Stop without a checkpoint, so that the next start must recover."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def _remove(self) -> None:
        if self._process:
            self.crash()
        shutil.rmtree(self.folder)


@contextlib.contextmanager
def pooler(url: str) -> Iterator[str]:
    """The same database behind PgBouncer, which hands two sessions out a transaction at a time."""
    import psycopg

    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if not program:
        pytest.skip("PgBouncer is not installed")
    behind, port, name = server(), free_port(), url.rpartition("/")[2]
    (behind.folder / "users").write_text(f'"tester" "{PASSWORD}"\n')
    (behind.folder / "pooler.ini").write_text(
        f"[databases]\n{name} = host=127.0.0.1 port={behind.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = md5\nauth_file = users\n"
        "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )
    pooled = url.replace(f":{behind.port}/", f":{port}/")
    command = [program, "--quiet", "pooler.ini"]
    with subprocess.Popen(command, cwd=behind.folder, **behind.account) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(psycopg.OperationalError), psycopg.connect(pooled):
                    break
                time.sleep(0.05)
            yield pooled
        finally:
            process.kill()


@functools.cache
def server() -> Server:
    return Server()
