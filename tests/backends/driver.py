"""Builds of the core that Python cannot load, run as a program (driver.cpp) that stands in for headwise._core."""

import atexit
import ctypes
import itertools
import platform
import shutil
import struct
import subprocess
from functools import cache, partial
from pathlib import Path

import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]
CROSS_COMPILER = "aarch64-linux-gnu-g++"

# name: (CMake options, the command that runs the program, instruction set, tools)
BUILDS = {"sanitized": (["-DHEADWISE_SANITIZE=ON", "-DCMAKE_CXX_COMPILER=clang++"], [], "best", ["clang++"])}
if platform.machine() == "x86_64":
    BUILDS["avx512-sizes"] = (["-DHEADWISE_WIDE=ON", "-DCMAKE_CXX_COMPILER=clang++"], [], "baseline", ["clang++"])
    BUILDS["neon-emulated"] = (
        ["-DCMAKE_SYSTEM_NAME=Linux", f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}", "-DCMAKE_EXE_LINKER_FLAGS=-static"],
        ["qemu-aarch64"],
        "neon",
        [CROSS_COMPILER, "qemu-aarch64"],
    )

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.int8, torch.uint8)
ERRORS = (ValueError, IndexError, RuntimeError)


def missing_tools(name):
    return [tool for tool in ("cmake", *BUILDS[name][3]) if not shutil.which(tool)]


@cache
def start(name):
    options, runner, instruction_set, _ = BUILDS[name]
    folder = ROOT / "build" / name
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):  # the test processes share this folder
        subprocess.run(["cmake", "-S", ROOT, "-B", folder, "-DHEADWISE_DRIVER=ON", *options], check=True)
        subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return Driver([*runner, folder / "driver", instruction_set])


def integers(values):
    return struct.pack(f"<{len(values)}q", *values)


def text(value):
    return integers([len(value)]) + value.encode()


def extent(tensor):
    """The bytes from a tensor's first element to its last: all that the core may touch."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def encoded(value, tensors):
    """Each value starts with a tag: 0 for None, 2 for a float, and otherwise 1. Its tensors are added to the list."""
    if value is None:
        return integers([0])
    if isinstance(value, float):
        return integers([2]) + struct.pack("<d", value)
    if isinstance(value, int):
        body = integers([value])
    elif isinstance(value, str):
        body = text(value)
    elif isinstance(value, torch.Tensor):
        tensors.append(value)
        layout = [number for axis in zip(value.shape, value.stride(), strict=True) for number in axis]
        body = integers([TYPES.index(value.dtype), value.ndim, *layout, extent(value)])
        body += ctypes.string_at(value.data_ptr(), extent(value))
    elif isinstance(value, tuple | list):
        body = text(",".join(value._fields)) if hasattr(value, "_fields") else integers([len(value)])
        body += b"".join(encoded(item, tensors) for item in value)
    else:
        body = integers([value.native.number])
    return integers([1]) + body


class Driver:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.numbers = itertools.count()
        for kind in ("Matrix", "Projection", "FeedForward", "Layer", "Stack", "Cache"):
            setattr(self, kind, partial(Built, self, kind))
        atexit.register(self.process.communicate)

    def read(self, count):
        data = self.process.stdout.read(count)
        if len(data) < count:
            start.cache_clear()  # so that the next test gets a new one
        assert len(data) == count, "the driver died: see its error output"
        return data

    def ask(self, command, number, *values):
        """Every tensor comes back, as the program left it."""
        tensors = []
        request = b"".join(encoded(value, tensors) for value in values)
        self.process.stdin.write(text(command) + integers([number, torch.get_num_threads()]) + request)
        self.process.stdin.flush()
        kind, length, result = struct.unpack("<3q", self.read(24))
        if error := self.read(length):
            raise ERRORS[kind](error.decode())
        for tensor in tensors:
            ctypes.memmove(tensor.data_ptr(), self.read(extent(tensor)), extent(tensor))
        return result

    def run(self, *request):
        self.ask("attend", 0, *request)


class Built:
    def __init__(self, driver, kind, spec):
        self.driver, self.kind, self.number = driver, kind, next(driver.numbers)
        driver.ask(kind, self.number, spec)

    def __getattr__(self, method):
        return partial(self.driver.ask, f"{self.kind}.{method}", self.number)
