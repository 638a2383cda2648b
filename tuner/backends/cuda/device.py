"""This process's hold on the GPU: the primary context, one stream, and its order with others."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from registry.errors import ArgumentError, TargetError
from registry.target import Target
from registry.target.gpu import local_gpu
from tuner.backends.cuda.nvrtc import INSTALL
from tuner.runtime.memory import Array

_NON_BLOCKING, _DISABLE_TIMING = 1, 2  # A stream's flag, and an event's
_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9  # CUpointer_attribute


class DeviceError(TargetError):
    """The driver refused a call. If `sticky`, it will refuse all others in this process."""

    def __init__(self, message: str, sticky: bool = False) -> None:
        advice = ". The GPU is lost to this process: start a new one." if sticky else ""
        super().__init__(message + advice)
        self.sticky = sticky


class _RefusedError(Exception):
    """pycuda's error, for the calls that pycuda lacks."""


def require_runnable(target: Target) -> None:
    """Raise a TargetError that says what is missing, unless `target`'s cubins run here."""
    missing = []
    try:
        gpu = local_gpu()
    except TargetError as error:
        gpu = None
        missing.append(str(error))
    if importlib.util.find_spec("pycuda") is None:
        missing.append(f"pycuda is not installed: {INSTALL}")
    if gpu is None or missing:
        raise TargetError(f"kernels for '{target}' cannot run here: {'; and '.join(missing)}")
    if not can_run(target, gpu.arch):
        raise TargetError(
            f"kernels for '{target}' cannot run on this machine's {gpu.name} ({gpu.arch}): "
            "use the target 'cuda'"
        )


def can_run(target: Target, arch: str) -> bool:
    """Whether a GPU of this architecture takes the target's cubins."""
    ours, theirs = _capability(target.arch), _capability(arch)
    return ours == theirs or (
        ours // 10 == theirs // 10 and ours < theirs and target.arch[-1] != "a"
    )


def require_measurable(target: Target) -> None:
    """Times are stored under their target's name, so it must be this very kind of GPU."""
    require_runnable(target)
    gpu = local_gpu()
    if _capability(target.arch) != _capability(gpu.arch) or target.emulated != gpu.emulated:
        raise TargetError(
            f"times taken on this machine's {gpu.name} would not be those of '{target}': "
            f"use the target 'cuda', which is '{Target.parse('cuda')}' here"
        )


def _capability(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


class Device:
    """All work goes down one stream, so a kernel's scratch memory needs no other guard.

    Everything but `active` and `keep` must be called inside `with device.active()`.
    """

    def __init__(self) -> None:
        try:
            self.driver: Any = importlib.import_module("pycuda.driver")
        except ImportError as error:
            raise TargetError(f"pycuda cannot be loaded ({error}): {INSTALL}") from None
        self.library = ctypes.CDLL("libcuda.so.1")
        self._lock, self._process = threading.RLock(), os.getpid()
        self._unused: list[object] = []
        try:
            self.driver.init()
            # The one that PyTorch and CuPy use, so that their pointers are valid in it.
            self._context = self.driver.Device(0).retain_primary_context()
        except self.driver.Error as error:
            raise TargetError(f"cannot open the GPU ({error}): check nvidia-smi") from None
        # Never torn down: at exit pycuda would detach a context that others may still be using.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        with self.active():
            self.stream = self.driver.Stream(_NON_BLOCKING)
            self._event = ctypes.c_void_p()
            self.call("cuEventCreate", ctypes.byref(self._event), _DISABLE_TIMING)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make the context current for this thread alone, and translate the driver's errors."""
        if os.getpid() != self._process:
            raise TargetError(
                "CUDA does not survive a fork: start the process with multiprocessing's 'spawn'"
            )
        with self._lock:
            try:
                self._context.push()
            except self.driver.Error as error:
                raise DeviceError(f"the GPU failed: {error}", sticky=True) from error
            try:
                if self._unused:
                    self.stream.synchronize()
                    self._unused.clear()
                yield
            except self.driver.MemoryError as error:
                raise MemoryError(f"the GPU is out of memory ({error})") from None
            except (self.driver.Error, _RefusedError) as error:
                sticky = bool(self.library.cuCtxSynchronize())
                raise DeviceError(f"the GPU failed: {error}", sticky) from error
            finally:
                # After a sticky error a pop may fail, and pycuda then aborts at exit.
                with contextlib.suppress(self.driver.Error):
                    self._context.pop()

    def keep(self, owner: object, resources: object) -> None:
        """Hold pycuda's objects while `owner` lives, and free them at the next use after that.

        The collector may run in any thread, where pycuda would leak them, and before the stream
        has finished with them.
        """
        weakref.finalize(owner, self._unused.append, resources)

    def call(self, name: str, *arguments: object) -> None:
        """A function of the driver that pycuda does not wrap, or not for another's stream."""
        if status := getattr(self.library, name)(*arguments):
            text = ctypes.c_char_p()
            self.library.cuGetErrorString(status, ctypes.byref(text))
            raise _RefusedError(f"{name} failed: {(text.value or b'%d' % status).decode()}")

    @contextlib.contextmanager
    def ordered_with(self, streams: Iterable[int]) -> Iterator[None]:
        """Our work follows what these streams hold now, and precedes what they are given next."""
        ours, theirs = ctypes.c_void_p(self.stream.handle), [ctypes.c_void_p(s) for s in streams]
        for stream in theirs:
            self.call("cuEventRecord", self._event, stream)
            self.call("cuStreamWaitEvent", ours, self._event, 0)
        try:
            yield
        finally:
            if theirs:
                self.call("cuEventRecord", self._event, ours)
            for stream in theirs:
                self.call("cuStreamWaitEvent", stream, self._event, 0)

    def require_own(self, pointer: int, label: str) -> None:
        """A launch on any other pointer would cost the process its GPU."""
        ordinal, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64(pointer)
        describe = self.library.cuPointerGetAttribute
        if describe(ctypes.byref(ordinal), _POINTER_DEVICE, address):
            raise ArgumentError(f"{label} does not point to GPU memory: was it freed?")
        if ordinal.value:
            raise ArgumentError(
                f"{label} is on GPU {ordinal.value}, and kernels run on GPU 0: move it, "
                "or choose the GPU with CUDA_VISIBLE_DEVICES"
            )
        describe(ctypes.byref(context), _POINTER_CONTEXT, address)  # Pooled memory has none.
        if context.value not in (None, self._context.handle):
            raise ArgumentError(
                f"{label} is not in the GPU's primary context: with pycuda, import "
                "pycuda.autoprimaryctx instead of pycuda.autoinit"
            )

    def allocate(self, size: int) -> Any:
        """`int()` of the result is its address."""
        return self.driver.mem_alloc(max(size, 1))

    def upload(self, pointer: int, array: Array) -> None:
        """`array` is C-contiguous. It may change on return only if it is not pinned."""
        if array.size:
            self.driver.memcpy_htod_async(pointer, _bytes(array), self.stream)

    def download(self, array: Array, pointer: int) -> None:
        if array.size:
            self.driver.memcpy_dtoh_async(_bytes(array), pointer, self.stream)
        self.stream.synchronize()

    def copy(self, target: int, source: int, size: int) -> None:
        self.driver.memcpy_dtod_async(target, source, size, self.stream)

    def fill(self, pointer: int, byte: int, size: int) -> None:
        if size:
            self.driver.memset_d8_async(pointer, byte, size, self.stream)


_opening = threading.Lock()
_opened = functools.cache(Device)


def device() -> Device:
    """The first visible GPU, opened once in a process."""
    with _opening:
        return _opened()


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
