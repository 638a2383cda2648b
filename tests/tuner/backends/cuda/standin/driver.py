"""The driver calls that tunebook and pycuda make, with device memory on the host.

It is as unforgiving as a GPU where that finds mistakes. A stream runs nothing until somebody waits
for it, so a missing dependency reads stale data. Calls need a current context, a stray pointer is
a sticky error, and large shared memory must be asked for. Its clock is made up: see the constants.
"""

import atexit
import collections
import ctypes
import functools
import itertools
import math
import mmap
import os
import struct
import threading
import traceback
from ctypes import c_float, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

from tests.tuner.backends.cuda.standin import MOST_ARGUMENTS, VARIABLE, twins

KERNEL_SECONDS, BLOCK_SECONDS = 2e-6, 1e-9
HOST_SECONDS = 9e-6  # Of each launch, be it of a kernel or of a graph
FILL_SECONDS = 60e-6
TICK_SECONDS = 0.5e-6  # Of an event

NAME = b"Stand-in GPU (emulated)"
ATTRIBUTES = {16: 132, 75: 9, 76: 0, 97: 227 << 10}  # Multiprocessors, sm_90, shared memory
ATTRIBUTES |= {1: 1024, 8: 48 << 10, 10: 32, 12: 64 << 10}  # The limits that GPUArray reads
ATTRIBUTES |= {38: 16 << 10}  # A small L2 cache
LARGEST_SIZE = 1 << 32  # A parameter below this is a size, and not a pointer.
MEMORY_BYTES = 1 << 30
PRIMARY, LEGACY_STREAM = 0xC0DA, 1

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_IMAGE, INVALID_CONTEXT = 1, 2, 100, 200, 201
NOT_FOUND, ILLEGAL_ADDRESS, NOT_SUPPORTED, CAPTURE_UNSUPPORTED, UNKNOWN = 500, 700, 801, 900, 999
_WITHOUT_CONTEXT = (
    "cuInit",
    "cuDevice",
    "cuDriver",
    "cuGetError",
    "cuCtxPush",
    "cuCtxPop",
    "cuCtxGetCurrent",
)
RELAXED_MODE = 2


class Refusal(Exception):
    """Its argument is the CUresult."""


@dataclass
class Stream:
    waiting: collections.deque = field(default_factory=collections.deque)
    given: int = 0
    clock: float = 0.0
    capture: list | None = None


@dataclass
class Mark:
    """One recording of an event."""

    stream: Stream
    position: int
    seconds: float = math.nan


@dataclass
class Kernel:
    entry: object
    parameters: int
    dynamic_bytes: int = 48 << 10


@functools.cache
def _error_text(code):
    known = {OUT_OF_MEMORY: b"out of memory", ILLEGAL_ADDRESS: b"an illegal memory access"}
    return ctypes.create_string_buffer(known.get(code, b"error %d" % code))


def _store(address, kind, value):
    kind.from_address(address).value = value


def _int(argument):
    """The upper half of a 32-bit argument's register holds anything."""
    return argument & 0xFFFFFFFF


class Driver:
    def __init__(self):
        self.calls = collections.Counter()
        self.memory = {}  # By address: the size, and the pages
        self.objects = {LEGACY_STREAM: Stream()}
        self.fault = 0
        self.clock = 0.0
        self._timed = None  # The stream, and how much it held, when an event was last recorded
        self._handles = itertools.count(0x1000)
        self._contexts = collections.defaultdict(list)
        self._modes = collections.defaultdict(int)
        self._lock = threading.RLock()

    def dispatch(self, name, arguments):
        name = name.decode()
        method = getattr(self, name, None)
        with self._lock:
            self.calls[name] += 1
            try:
                if method is None:
                    raise Refusal(NOT_SUPPORTED)
                if not name.startswith(_WITHOUT_CONTEXT):
                    if not self.current:
                        raise Refusal(INVALID_CONTEXT)
                    if self.fault:
                        raise Refusal(self.fault)
                method(*arguments[: method.__code__.co_argcount - 1])
            except Refusal as refusal:
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN
        return 0

    @property
    def current(self):
        """This thread's stack of contexts."""
        return self._contexts[threading.get_ident()]

    def _new(self, result, value):
        handle = next(self._handles)
        self.objects[handle] = value
        _store(result, c_uint64, handle)

    def _destroy(self, handle):
        del self.objects[handle]

    cuStreamDestroy_v2 = cuEventDestroy_v2 = cuGraphDestroy = cuGraphExecDestroy = _destroy

    # The device and its context

    def cuInit(self):
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            raise Refusal(NO_DEVICE)

    def cuGetErrorString(self, code, result):
        _store(result, c_void_p, ctypes.addressof(_error_text(_int(code))))

    def cuDeviceGet(self, result):
        _store(result, c_int, 0)

    cuCtxGetDevice = cuDeviceGet

    def cuDeviceGetName(self, result):
        ctypes.memmove(result, NAME + b"\0", len(NAME) + 1)

    def cuDeviceGetAttribute(self, result, attribute):
        _store(result, c_int, ATTRIBUTES[_int(attribute)])

    def cuDeviceComputeCapability(self, major, minor):
        _store(major, c_int, ATTRIBUTES[75])
        _store(minor, c_int, ATTRIBUTES[76])

    def cuDevicePrimaryCtxRetain(self, result):
        _store(result, c_uint64, PRIMARY)

    def cuDevicePrimaryCtxRelease_v2(self):
        pass

    def cuCtxPushCurrent_v2(self, context):
        self.current.append(context)

    def cuCtxPopCurrent_v2(self, result):
        _store(result, c_uint64, self.current.pop())

    def cuCtxGetCurrent(self, result):
        _store(result, c_uint64, self.current[-1] if self.current else 0)

    def cuCtxSynchronize(self):
        for handle, value in list(self.objects.items()):
            if isinstance(value, Stream):
                self.cuStreamSynchronize(handle)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread, given = threading.get_ident(), c_int.from_address(mode)
        self._modes[thread], given.value = given.value, self._modes[thread]

    def _require_safe(self):
        """Allocating would spoil a capture, unless this thread has said that it knows."""
        streams = (value for value in self.objects.values() if isinstance(value, Stream))
        relaxed = self._modes[threading.get_ident()] == RELAXED_MODE
        if not relaxed and any(stream.capture is not None for stream in streams):
            raise Refusal(CAPTURE_UNSUPPORTED)

    # Streams and events

    def _stream(self, handle):
        return self.objects[handle or LEGACY_STREAM]

    def _enqueue(self, handle, work):
        """`work` returns the seconds that it takes, if any."""
        stream = self._stream(handle)
        if stream.capture is not None:
            raise Refusal(CAPTURE_UNSUPPORTED)
        stream.waiting.append((self.clock, work))
        stream.given += 1

    def _advance(self, stream, position):
        while stream.given - len(stream.waiting) < position:
            given_at, work = stream.waiting.popleft()
            stream.clock = max(stream.clock, given_at)
            seconds = work()
            stream.clock += seconds if isinstance(seconds, float) else 0

    def cuStreamCreate(self, result):
        self._new(result, Stream())

    def cuStreamSynchronize(self, handle):
        stream = self._stream(handle)
        if stream.capture is not None:
            raise Refusal(CAPTURE_UNSUPPORTED)
        self._advance(stream, stream.given)
        self.clock = max(self.clock, stream.clock)

    def cuEventCreate(self, result):
        self._new(result, None)

    def cuEventRecord(self, event, handle):
        stream = self._stream(handle)
        mark = self.objects[event] = Mark(stream, stream.given + 1)
        self._enqueue(handle, lambda: setattr(mark, "seconds", stream.clock))
        self._timed = handle, stream.given

    def cuStreamWaitEvent(self, handle, event):
        mark = self.objects[event]
        self._enqueue(handle, lambda: self._advance(mark.stream, mark.position))

    def cuEventSynchronize(self, event):
        mark = self.objects[event]
        self._advance(mark.stream, mark.position)
        self.clock = max(self.clock, mark.seconds)

    def cuEventElapsedTime_v2(self, result, start, stop):
        first, last = (round(self.objects[e].seconds / TICK_SECONDS) for e in (start, stop))
        _store(result, c_float, (last - first) * TICK_SECONDS * 1e3)

    # Memory

    def _holds(self, address, size=0):
        return any(0 <= address - start <= held - size for start, (held, _) in self.memory.items())

    def _require(self, address, size=0):
        if not self._holds(address, size):
            raise Refusal(INVALID_VALUE)

    def cuMemAlloc_v2(self, result, size):
        self._require_safe()
        if size + sum(held for held, _ in self.memory.values()) > MEMORY_BYTES:
            raise Refusal(OUT_OF_MEMORY)
        if not size:
            raise Refusal(INVALID_VALUE)
        pages = mmap.mmap(-1, size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        ctypes.memset(address, 0xFF, size)
        self.memory[address] = size, pages
        _store(result, c_uint64, address)

    def cuMemFree_v2(self, address):
        self.cuCtxSynchronize()
        del self.memory[address]

    def cuPointerGetAttribute(self, result, attribute, address):
        self._require(address)
        _store(result, *{1: (c_uint64, PRIMARY), 9: (c_int, 0)}[_int(attribute)])

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self._require(target, size)
        data = ctypes.string_at(source, size)  # Pageable memory is read at once.
        self._enqueue(stream, lambda: ctypes.memmove(target, data, size))

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        self._require(source, size)
        self._enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        self._require(target, size)
        self.cuMemcpyDtoHAsync_v2(target, source, size, stream)

    def cuMemcpyHtoD_v2(self, target, source, size):
        self.cuMemcpyHtoDAsync_v2(target, source, size, LEGACY_STREAM)

    def cuMemcpyDtoH_v2(self, target, source, size):
        self.cuMemcpyDtoHAsync_v2(target, source, size, LEGACY_STREAM)
        self.cuStreamSynchronize(LEGACY_STREAM)

    def cuMemsetD8Async(self, target, byte, size, stream):
        self._require(target, size)
        self._enqueue(stream, lambda: ctypes.memset(target, byte & 0xFF, size) and FILL_SECONDS)

    # Kernels and graphs

    def cuModuleLoadData(self, result, image):
        self._require_safe()
        if (twin := twins.load(image)) is None:
            raise Refusal(INVALID_IMAGE)
        self._new(result, twin)

    def cuModuleUnload(self, module):
        self.cuCtxSynchronize()
        ctypes.CDLL(None).dlclose(c_void_p(self.objects.pop(module)._handle))

    def cuModuleGetFunction(self, result, module, name):
        twin, name = self.objects[module], ctypes.string_at(name).decode()
        entry = getattr(twin, f"emulate_{name}", None)
        if entry is None:
            raise Refusal(NOT_FOUND)
        self._new(result, Kernel(entry, twin[f"parameters_{name}"]()))

    def cuFuncSetAttribute(self, function, attribute, value):
        if _int(attribute) != 8 or _int(value) > ATTRIBUTES[97]:
            raise Refusal(INVALID_VALUE)
        self.objects[function].dynamic_bytes = _int(value)

    def _launch(self, function, sizes, parameters):
        """`sizes` are the grid, the block and the shared bytes."""
        (*sizes, shared), kernel = map(_int, sizes), self.objects[function]
        if shared > kernel.dynamic_bytes or math.prod(sizes[3:]) > 1024 or not all(sizes):
            raise Refusal(INVALID_VALUE)
        places = (c_uint64 * kernel.parameters).from_address(parameters)
        values = tuple(c_uint64.from_address(place).value for place in places)
        return function, tuple(sizes[:3]), tuple(sizes[3:]), shared, values

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters):
        launch = self._launch(function, (gx, gy, gz, bx, by, bz, shared), parameters)
        self.clock += HOST_SECONDS
        if (capture := self._stream(stream).capture) is not None:
            capture.append(launch)
        else:
            self._enqueue(stream, functools.partial(self._run, [launch], [launch]))

    def _run(self, timed, executed):
        for function, grid, block, shared, pointers in executed:
            values = [c_uint64(pointer) for pointer in pointers]
            parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
            sizes = (c_uint * 3)(*grid), (c_uint * 3)(*block)
            entry = self.objects[function].entry
            known = (self._holds(pointer) for pointer in pointers if pointer >= LARGEST_SIZE)
            if not all(known) or entry(*sizes, shared, parameters):
                self.fault = ILLEGAL_ADDRESS
                raise Refusal(self.fault)
        return float(sum(KERNEL_SECONDS + BLOCK_SECONDS * math.prod(x[1]) for x in timed))

    def cuStreamBeginCapture_v2(self, handle):
        self._stream(handle).capture = []

    def cuStreamEndCapture(self, handle, result):
        stream = self._stream(handle)
        self._new(result, stream.capture)
        stream.capture = None

    def cuStreamIsCapturing(self, handle, result):
        _store(result, c_int, self._stream(handle).capture is not None)

    def cuGraphCreate(self, result):
        self._new(result, [])

    def _described(self, node):
        function, *sizes, parameters = struct.unpack("Q7IQ", ctypes.string_at(node, 48))
        return self._launch(function, sizes, parameters)

    def cuGraphAddKernelNode_v2(self, result, graph, after, count, node):
        """Only chains: each node must follow the last."""
        launches = self.objects[graph]
        waits = [c_uint64.from_address(after).value] if count else []
        if waits != [graph << 20 | len(launches)] * bool(launches):
            raise Refusal(NOT_SUPPORTED)
        launches.append(self._described(node))
        _store(result, c_uint64, graph << 20 | len(launches))

    def cuGraphInstantiateWithFlags(self, result, graph):
        self._new(result, list(self.objects[graph]))

    def cuGraphExecKernelNodeSetParams_v2(self, graph, handle, node):
        self.objects[graph][handle % (1 << 20) - 1] = self._described(node)

    def cuGraphLaunch(self, graph, stream):
        """A stopwatch's repeats would compute the same again, so they only take time."""
        launches = list(self.objects[graph])
        self.clock += HOST_SECONDS
        self._enqueue(
            stream, functools.partial(self._run, launches, [] if self._timing(stream) else launches)
        )

    def _timing(self, stream):
        return self._timed == (stream, self._stream(stream).given)


DRIVER = Driver()
_FORWARD = ctypes.CFUNCTYPE(c_int, ctypes.c_char_p, ctypes.POINTER(c_uint64))(
    lambda name, arguments: DRIVER.dispatch(name, arguments[:MOST_ARGUMENTS])
)


def install():
    """Once it is loaded, whoever asks for libcuda.so.1 gets this library."""
    library = ctypes.CDLL(os.path.join(os.environ[VARIABLE], "libcuda.so.1"))
    forward = c_void_p.in_dll(library, "forward")
    forward.value = ctypes.cast(_FORWARD, c_void_p).value
    atexit.register(setattr, forward, "value", None)
