"""Messages between the driver and a worker: a JSON object, then any number of raw blocks."""

from __future__ import annotations

import json
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

Block = bytes | bytearray | memoryview

_LENGTH = struct.Struct("<Q")


class Message(NamedTuple):
    fields: dict[str, Any]
    blocks: Sequence[Block] = ()


class Failure(Exception):
    """A trial did not succeed. `status` is what the registry stores for it."""

    def __init__(self, status: str, error: str) -> None:
        super().__init__(error)
        self.status, self.error = status, error


def send(connection: socket.socket, message: Message) -> None:
    sizes = [memoryview(block).nbytes for block in message.blocks]
    text = json.dumps([message.fields, sizes]).encode()
    for block in (_LENGTH.pack(len(text)) + text, *message.blocks):
        connection.sendall(block, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Message:
    """Raises `EOFError` if the other side has gone."""
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    fields, sizes = json.loads(_read(connection, length))
    return Message(fields, [_read(connection, size) for size in sizes])


def _read(connection: socket.socket, size: int) -> bytearray:
    block = bytearray(size)
    rest = memoryview(block)
    while rest:
        count = connection.recv_into(rest)
        if not count:
            raise EOFError
        rest = rest[count:]
    return block
