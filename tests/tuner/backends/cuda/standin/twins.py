"""Gives each cubin that NVRTC makes a twin: the same text built for the host's emulator."""

import ctypes
import functools
import hashlib
import os
import struct
from pathlib import Path

from tests.tuner.backends.cuda import emulator
from tests.tuner.backends.cuda.standin import VARIABLE


def install():
    from tuner.backends.cuda import nvrtc

    compile_source = nvrtc.compile_source

    @functools.wraps(compile_source)
    def with_twin(source, arch):
        binary = compile_source(source, arch)
        path = _path(ctypes.cast(binary.cubin, ctypes.c_void_p).value)
        if not path.exists():
            emulator.build(source, path.with_suffix(f".{os.getpid()}"), "-O0").replace(path)
        return binary

    nvrtc.compile_source = with_twin


def load(address):
    """The twin of the cubin at this address, or None."""
    path = _path(address)
    return ctypes.CDLL(str(path)) if path.exists() else None


def _path(address):
    """The driver is not told an image's length. Its two ELF tables come last."""
    programs, sections, *sizes = struct.unpack("<32xQQ6xHHHH2x", ctypes.string_at(address, 64))
    length = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
    digest = hashlib.sha256(ctypes.string_at(address, length)).hexdigest()
    return Path(os.environ[VARIABLE], f"{digest}.so")
