"""Arrays that end or begin at an inaccessible page, so that any overrun is fatal."""

import ctypes
import math
import mmap

import numpy as np

_libc = ctypes.CDLL(None)
_CANARY = 0xA5


class Guarded:
    """One array between two guard pages. It touches one; canary bytes fill the gap to the other."""

    def __init__(self, shape, dtype, at_end):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        page = mmap.PAGESIZE
        room = max(-(-size // page), 1) * page
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
        for start in (0, page + room):
            address = ctypes.c_void_p(whole.ctypes.data + start)
            assert _libc.mprotect(address, ctypes.c_size_t(page), 0) == 0
        usable = whole[page : page + room]
        usable[:] = _CANARY
        first = room - size if at_end else 0
        self._spare = usable[:first] if at_end else usable[size:]
        self.array = usable[first : first + size].view(dtype).reshape(shape)

    def intact(self):
        return bool((self._spare == _CANARY).all())
