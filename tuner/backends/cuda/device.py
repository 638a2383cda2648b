"""This process's hold on the GPU: the primary context, and the stream that each call runs on."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from registry.errors import ArgumentError, TargetError
from registry.target import Target
from registry.target.gpu import capability, local_gpu
from tuner.backends.cuda.nvrtc import INSTALL
from tuner.runtime.memory import Array

LEGACY_STREAM = 1  # The default one, which is also what 0 means to the driver.
_THREAD_STREAM = 2  # A different one in each thread.
_NON_BLOCKING, _DISABLE_TIMING = 1, 2  # A stream's flag, and an event's
_POINTER_CONTEXT, _POINTER_DEVICE = 1, 9  # CUpointer_attribute
_L2_BYTES = 38  # CUdevice_attribute
_RELAXED = 2  # CUstreamCaptureMode
_MOST_POINTERS = 4096


class DeviceError(TargetError):
    """The driver refused a call. If `sticky`, it will refuse all others in this process."""

    def __init__(self, message: str, sticky: bool = False) -> None:
        advice = ". The GPU is lost to this process: start a new one." if sticky else ""
        super().__init__(message + advice)
        self.sticky = sticky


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
    ours, theirs = capability(target.arch), capability(arch)
    return ours == theirs or (
        ours // 10 == theirs // 10 and ours < theirs and target.arch[-1] != "a"
    )


def require_measurable(target: Target) -> None:
    """Times are stored under their target's name, so it must be this very kind of GPU."""
    require_runnable(target)
    gpu = local_gpu()
    here = capability(gpu.arch), gpu.emulated, gpu.model
    if (capability(target.arch), target.emulated, target.model or gpu.model) != here:
        raise TargetError(
            f"times taken on this machine's {gpu.name} would not be those of '{target}': "
            f"use the target 'cuda', which is '{Target.parse('cuda')}' here"
        )


class Handle(c_void_p):
    """Something that the driver made, and that `destroy` gives back."""

    destroy: Any = None

    def __del__(self) -> None:
        if self.destroy and not sys.is_finalizing():
            self.destroy(c_void_p(self.value))  # A lost GPU may refuse.


class _Thread(threading.local):
    stream: c_void_p | None = None  # The stream of this thread's call.
    capturing = False


class Device:
    """Work goes down `stream`: the caller's inside a `Queue`, and otherwise one of our own.

    Driver calls need a `Queue` or `active` around them; making or freeing something, `active`.
    """

    def __init__(self) -> None:
        try:
            self.driver: Any = importlib.import_module("pycuda.driver")
        except ImportError as error:
            raise TargetError(f"pycuda cannot be loaded ({error}): {INSTALL}") from None
        self.library = ctypes.CDLL("libcuda.so.1")
        self.thread, self.lock, self._process = _Thread(), threading.RLock(), os.getpid()
        self._unused: list[object] = []
        self._own_pointers: set[int] = set()
        try:
            self.driver.init()
            # The one that PyTorch and CuPy use, so that their pointers are valid in it.
            self._context = self.driver.Device(0).retain_primary_context()
        except self.driver.Error as error:
            raise TargetError(f"cannot open the GPU ({error}): check nvidia-smi") from None
        self._handle = self._context.handle
        # Never torn down: at exit pycuda would detach a context that others may still be using.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        with self.active():
            self.own_stream = self.make("cuStreamCreate", None, _NON_BLOCKING)
            self._event = self.make("cuEventCreate", None, _DISABLE_TIMING)
            self.unread = self.allocate(4)  # A word for kernels to write, when nobody will look.
            self.call("cuDeviceGetAttribute", byref(size := c_int()), _L2_BYTES, 0)
        self.cache_bytes = size.value

    @property
    def stream(self) -> c_void_p:
        return self.thread.stream or self.own_stream

    def enter(self) -> bool:
        """Make the context current. Returns whether it had to be pushed."""
        self._require_unforked()
        current = c_void_p()
        self.library.cuCtxGetCurrent(byref(current))
        if current.value != self._handle:
            self.call("cuCtxPushCurrent_v2", c_void_p(self._handle))
        return bool(current.value != self._handle)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Work inside goes down our own stream, and leaves any capture of a graph unharmed."""
        self._require_unforked()
        with self.lock:
            try:
                self._context.push()
            except self.driver.Error as error:
                raise DeviceError(f"the GPU failed: {error}", sticky=True) from error
            mode, outer = c_int(_RELAXED), self.thread.stream
            self.library.cuThreadExchangeStreamCaptureMode(byref(mode))
            self.thread.stream = None
            try:
                if not self.thread.capturing:
                    self._unused.clear()  # Freeing waits for all that the GPU is doing.
                yield
            except self.driver.MemoryError as error:
                raise MemoryError(f"the GPU is out of memory ({error})") from None
            except self.driver.Error as error:
                raise self._failure(str(error)) from error
            finally:
                self.thread.stream = outer
                self.library.cuThreadExchangeStreamCaptureMode(byref(mode))
                # After a sticky error a pop may fail, and pycuda then aborts at exit.
                with contextlib.suppress(self.driver.Error):
                    self._context.pop()

    def keep(self, owner: object, resources: object) -> None:
        """Hold the resources while `owner` lives, and free them at the next chance after that.

        The collector may run in any thread, where there is no context, and during a capture.
        """
        weakref.finalize(owner, self._unused.append, resources)

    def tidy(self) -> None:
        if self._unused:
            with self.active():
                pass

    def call(self, name: str, *arguments: object) -> None:
        """A function of the driver: pycuda's take no stream of another's, and know no graphs."""
        if status := getattr(self.library, name)(*arguments):
            text = ctypes.c_char_p()
            self.library.cuGetErrorString(status, byref(text))
            raise self._failure(f"{name} failed: {(text.value or b'%d' % status).decode()}")

    def make(self, name: str, destroy: str | None, *arguments: object) -> Handle:
        """What a function of the driver gives through its first parameter."""
        made = Handle()
        self.call(name, byref(made), *arguments)
        made.destroy = destroy and getattr(self.library, destroy)
        return made

    def order(self, first: c_void_p, then: c_void_p) -> None:
        with self.lock:
            self.call("cuEventRecord", self._event, first)
            self.call("cuStreamWaitEvent", then, self._event, 0)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def require_own(self, pointer: int, label: str) -> None:
        """A launch on any other pointer would cost the process its GPU."""
        if pointer in self._own_pointers:
            return
        ordinal, context, address = c_int(), c_void_p(), c_uint64(pointer)
        describe = self.library.cuPointerGetAttribute
        with self.active():
            if describe(byref(ordinal), _POINTER_DEVICE, address):
                raise ArgumentError(f"{label} does not point to GPU memory: was it freed?")
            require_first(ordinal.value, label)
            describe(byref(context), _POINTER_CONTEXT, address)  # Null for pooled memory.
        if context.value not in (None, self._handle):
            raise ArgumentError(
                f"{label} is not in the GPU's primary context: with pycuda, import "
                "pycuda.autoprimaryctx instead of pycuda.autoinit"
            )
        if len(self._own_pointers) >= _MOST_POINTERS:
            self._own_pointers.clear()
        self._own_pointers.add(pointer)

    def allocate(self, size: int) -> Any:
        """`int()` of the result is its address."""
        return self.driver.mem_alloc(max(size, 1))

    def upload(self, pointer: int, array: Array) -> None:
        """`array` is C-contiguous. It may change on return only if it is not pinned."""
        self._move("cuMemcpyHtoDAsync_v2", pointer, array.ctypes.data, array.nbytes)

    def download(self, array: Array, pointer: int) -> None:
        self._move("cuMemcpyDtoHAsync_v2", array.ctypes.data, pointer, array.nbytes)
        self.wait()

    def copy(self, target: int, source: int, size: int) -> None:
        self._move("cuMemcpyDtoDAsync_v2", target, source, size)

    def fill(self, pointer: int, byte: int, size: int) -> None:
        self._move("cuMemsetD8Async", pointer, byte, size)

    def _move(self, name: str, target: int, source: int, size: int) -> None:
        if size:
            self.call(name, c_uint64(target), c_uint64(source), c_size_t(size), self.stream)

    def _failure(self, cause: str) -> DeviceError:
        sticky = not self.thread.capturing and bool(self.library.cuCtxSynchronize())
        return DeviceError(f"the GPU failed: {cause}", sticky)

    def _require_unforked(self) -> None:
        if os.getpid() != self._process:
            raise TargetError(
                "CUDA does not survive a fork: start the process with multiprocessing's 'spawn'"
            )


class Queue:
    """Work inside goes down the first of `streams`, after what they all hold now and before what
    they are given next. With `waits`, it has finished by the end.

    Entering gives a key for scratch memory: calls with equal keys run one after another. A captured
    call may be replayed at any time, so it has one to itself.
    """

    __slots__ = ("_gpu", "_others", "_outer", "_pushed", "_stream", "_waits")

    def __init__(self, gpu: Device, streams: Sequence[int] = (), waits: bool = False) -> None:
        self._gpu, self._waits, self._others = gpu, waits, streams[1:]
        self._stream = c_void_p(streams[0]) if streams else gpu.stream

    def __enter__(self) -> object:
        gpu, stream, thread = self._gpu, self._stream, self._gpu.thread
        self._pushed, self._outer = gpu.enter(), (thread.stream, thread.capturing)
        try:
            capture = c_int()
            if stream is not gpu.own_stream and stream.value != LEGACY_STREAM:
                gpu.call("cuStreamIsCapturing", stream, byref(capture))
            if capture.value and self._waits:
                raise ArgumentError(
                    "a call that is captured in a CUDA graph takes only arrays that name a stream"
                )
            for other in self._others:
                gpu.order(c_void_p(other), stream)
        except BaseException:
            self._leave()
            raise
        thread.stream, thread.capturing = stream, bool(capture.value)
        if capture.value:
            return object()
        return threading.current_thread() if stream.value == _THREAD_STREAM else stream.value

    def __exit__(self, *_: object) -> None:
        gpu = self._gpu
        try:
            for other in self._others:
                gpu.order(self._stream, c_void_p(other))
            if self._waits:
                gpu.wait()
                gpu.tidy()
        finally:
            self._leave()

    def _leave(self) -> None:
        self._gpu.thread.stream, self._gpu.thread.capturing = self._outer
        if self._pushed:
            self._gpu.library.cuCtxPopCurrent_v2(byref(c_void_p()))


def require_first(ordinal: int, label: str) -> None:
    if ordinal:
        raise ArgumentError(
            f"{label} is on GPU {ordinal}, and kernels run on GPU 0: move it, "
            "or choose the GPU with CUDA_VISIBLE_DEVICES"
        )


_opening = threading.Lock()
_opened = functools.cache(Device)


def device() -> Device:
    """The first visible GPU, opened once in a process."""
    with _opening:
        return _opened()
