"""Builds of the core that Python cannot load, run as a program (driver.cpp) that stands in for headwise._core."""

import atexit
import ctypes
import itertools
import platform
import shutil
import struct
import subprocess
from functools import cache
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

TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.int8)
ATTEND, BUILD, RUN_PART = range(3)
ERRORS = (ValueError, IndexError)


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


def counted(values):
    return integers([len(values), *values])


def extent(tensor):
    """The bytes from a tensor's first element to its last: all that the core may touch."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def pack(tensors):
    parts = [integers([len(tensors)])]
    for t in tensors:
        if t is None:
            parts.append(integers([-1]))
        else:
            layout = [number for axis in zip(t.shape, t.stride(), strict=True) for number in axis]
            parts.append(integers([t.ndim, TYPES.index(t.dtype), *layout, extent(t)]))
            parts.append(ctypes.string_at(t.data_ptr(), extent(t)))
    return b"".join(parts)


class Driver:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.part_numbers = itertools.count()
        atexit.register(self.process.communicate)

    def read(self, count):
        data = self.process.stdout.read(count)
        assert len(data) == count, "the driver died: see its error output"
        return data

    def ask(self, command, request, outputs=()):
        self.process.stdin.write(integers([command, torch.get_num_threads()]) + request)
        self.process.stdin.flush()
        kind, length = struct.unpack("<2q", self.read(16))
        if error := self.read(length):
            raise ERRORS[kind](error.decode())
        for t in outputs:
            if t is not None:
                ctypes.memmove(t.data_ptr(), self.read(extent(t)), extent(t))

    def run(self, task, inputs, program, operands, offset, scale, softcap, dropout, seed, arrays):
        header = integers([task, offset, seed]) + struct.pack("<3d", scale, softcap, dropout)
        self.ask(ATTEND, header + counted(program) + pack(inputs) + pack(operands) + pack(arrays), arrays)

    def build(self, kind, numbers, arrays, parts):
        header = integers([kind, len(numbers)]) + struct.pack(f"<{len(numbers)}d", *numbers)
        self.ask(BUILD, header + pack(arrays) + counted([part.number if part else -1 for part in parts]))
        return Part(self, next(self.part_numbers))


class Part:
    def __init__(self, driver, number):
        self.driver, self.number = driver, number

    def run(self, numbers, inputs, outputs):
        self.driver.ask(RUN_PART, integers([self.number]) + counted(numbers) + pack(inputs) + pack(outputs), outputs)
