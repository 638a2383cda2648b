"""A calibration in an export. It is too large for one line, so it is cut into pieces."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import Any

from registry.errors import ScheduleError
from registry.exchange.lines import MAX_LINE, BadLine
from registry.store.model_plan import MOST_CALIBRATION_BYTES, Calibration
from registry.store.record import compact_json

PIECE_BYTES = MAX_LINE // 8


def write(digest: str, data: bytes) -> Iterator[str]:
    for start in range(0, len(data), PIECE_BYTES):
        piece = base64.b64encode(data[start : start + PIECE_BYTES]).decode()
        where = {"digest": digest, "size": len(data), "start": start}
        yield compact_json({"type": "calibration", **where, "data": piece})


class Assembly:
    """Joins the pieces of one calibration at a time, which come in order."""

    def __init__(self) -> None:
        self._digest, self._data = "", bytearray()

    def add(self, line: dict[str, Any]) -> tuple[str, bytes] | None:
        """The digest and the bytes, once they are whole and sound."""
        digest, size, start = (line.get(name) for name in ("digest", "size", "start"))
        if not isinstance(digest, str) or type(size) is not int or type(start) is not int:
            raise BadLine("a piece of a calibration needs a 'digest', a 'size' and a 'start'")
        if size > MOST_CALIBRATION_BYTES:
            raise BadLine(f"its calibration has over {MOST_CALIBRATION_BYTES:,} bytes")
        if start == 0:
            self._digest, self._data = digest, bytearray()
        if (digest, start) != (self._digest, len(self._data)):
            raise BadLine(f"an earlier piece of calibration {digest[:12]} is missing")
        try:
            self._data += base64.b64decode(line.get("data", 0), validate=True)
        except (ValueError, TypeError):
            raise BadLine("its 'data' is not in base64") from None
        if len(self._data) < size:
            return None
        whole, self._data = bytes(self._data), bytearray()
        try:
            Calibration.from_bytes(whole, digest)
        except ScheduleError as error:
            raise BadLine(str(error)) from None
        return digest, whole
