"""Messages between the driver and a worker: a JSON object, then any number of raw blocks."""

from __future__ import annotations

import json
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

Block = bytes | memoryview


class Message(NamedTuple):
    fields: dict[str, Any]
    blocks: Sequence[Block] = ()


class Failure(Exception):
    """A trial did not succeed. `status` is what the registry stores for it."""

    def __init__(self, status: str, error: str) -> None:
        super().__init__(error)
        self.status, self.error = status, error


def send(connection: Connection, message: Message) -> None:
    for block in (json.dumps([message.fields, len(message.blocks)]).encode(), *message.blocks):
        connection.send_bytes(block)


def receive(connection: Connection) -> Message:
    """Raises `EOFError` or `OSError` if the other side has gone."""
    fields, count = json.loads(connection.recv_bytes())
    return Message(fields, [connection.recv_bytes() for _ in range(count)])
