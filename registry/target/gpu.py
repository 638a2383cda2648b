"""Facts about NVIDIA GPUs: each architecture's limits, and what the driver says of this one."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from registry.errors import TargetError

WARP = 32
THREAD_REGISTERS = 255
VECTOR_BYTES = 16  # The most that one thread reads or writes at a time.
# Ends the name of a stand-in GPU, so that its times are never taken for a real one's.
EMULATED = "-emulated"

# Shared memory that a block may ask for, in KiB, and the multiprocessors of a typical device.
_ARCHITECTURES = {
    75: (64, 40),
    80: (163, 108),
    86: (99, 82),
    87: (163, 16),
    89: (99, 128),
    90: (227, 132),
    100: (227, 148),
    103: (227, 148),
    110: (227, 20),
    120: (99, 170),
    121: (99, 48),
}
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class DeviceLimits:
    """What one launch may use. `threads`, `shared_bytes` and `registers` are for a block."""

    shared_bytes: int = 48 << 10
    multiprocessors: int = 80
    threads: int = 1024
    block: tuple[int, int, int] = (1024, 1024, 64)
    grid: tuple[int, int, int] = (2**31 - 1, 65535, 65535)
    registers: int = 64 << 10

    def block_sizes(self, up_to: int) -> list[int]:
        """The powers of two from a warp to the most threads, that `up_to` elements can fill."""
        sizes = (WARP << shift for shift in range((self.threads // WARP).bit_length()))
        return [size for size in sizes if size <= up_to] or [up_to]


class Gpu(NamedTuple):
    """An `emulated` one is a test's stand-in for the driver, which says so in its name."""

    name: str
    arch: str
    emulated: bool
    multiprocessors: int

    @property
    def model(self) -> str:
        """Such as `h200-132sm`. The count tells apart a slice of a GPU, and cards of one name."""
        return f"{'-'.join(words_of(self.name))[:48]}-{self.multiprocessors}sm"


def words_of(name: str) -> list[str]:
    """What identifies a GPU in its name, however that is spelled."""
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word != "nvidia"]


def capability(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


def identify(options: Mapping[str, str]) -> tuple[str, str, int, str]:
    """Without an architecture, it is this machine's GPU."""
    if "arch" not in options and "model" in options:
        raise TargetError("a GPU's model needs its architecture: 'cuda -arch=sm_90 -model=…'")
    if "arch" not in options:
        try:
            gpu = local_gpu()
        except TargetError as error:
            raise TargetError(
                f"target 'cuda' is read from the GPU, but {error}. To compile without one, "
                "name an architecture: 'cuda -arch=sm_90'"
            ) from None
        return gpu.arch + EMULATED * gpu.emulated, "", 0, gpu.model
    if not re.fullmatch(rf"sm_\d{{2,3}}[a-z]?({EMULATED})?", arch := options["arch"]):
        raise TargetError(f"target 'cuda -arch={arch}' needs an architecture: 'cuda -arch=sm_90'")
    return arch, "", 0, options.get("model", "")


@functools.cache
def limits_of(arch: str, model: str) -> DeviceLimits:
    """They follow from the target's name alone, so every machine makes it the same schedules."""
    kibibytes, multiprocessors = _ARCHITECTURES.get(capability(arch), (48, 80))
    counted = re.search(r"-([1-9]\d{0,3})sm$", model)
    return DeviceLimits(kibibytes << 10, int(counted[1]) if counted else multiprocessors)


@functools.cache
def local_gpu() -> Gpu:
    """The first GPU that `CUDA_VISIBLE_DEVICES` leaves. Reading it makes no context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise TargetError(
            "this machine has no NVIDIA driver (libcuda.so.1 was not found): install one, "
            "or in a container pass the GPU through with --gpus all"
        ) from None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        raise TargetError(
            f"the NVIDIA driver finds no usable GPU (CUDA error {status}): "
            "check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        if status := driver.cuDeviceGetAttribute(ctypes.byref(value), number, device):
            raise TargetError(f"the NVIDIA driver cannot describe the GPU (CUDA error {status})")
        return value.value

    driver.cuDeviceGetName(name, len(name), device)
    label = name.value.decode(errors="replace")
    arch = f"sm_{attribute(_MAJOR)}{attribute(_MINOR)}"
    return Gpu(label, arch, "emulated" in label, attribute(_MULTIPROCESSORS))
