"""Answers torch's CUDA profiler from the runtime's log. It has names, but no times."""

import ctypes
import functools
import subprocess
from dataclasses import dataclass

import torch

runtime = ctypes.CDLL("libcuda.so.1")
runtime.stand_in_stop_log.restype = ctypes.c_char_p


@dataclass
class Event:
    name: str
    device_index: int
    device_resource_id: int  # Torch's name for the stream.


@functools.cache
def symbols_of(library):
    table = subprocess.check_output(["nm", "--demangle", "--defined-only", library], text=True)
    rows = (line.split(maxsplit=2) for line in table.splitlines())
    return {int(offset, 16): name for offset, _, name in rows}


def event_of(line):
    name, device, stream = line.split("\t")
    if name.startswith("/"):  # One of our kernels, as LIBRARY+OFFSET.
        library, _, offset = name.rpartition("+")
        name = symbols_of(library)[int(offset)]
    return Event(name, int(device), int(stream))


class LogProfile:
    def __enter__(self):
        runtime.stand_in_start_log()
        return self

    def __exit__(self, *_):
        self.lines = runtime.stand_in_stop_log().decode().splitlines()

    def events(self):
        return [event_of(line) for line in self.lines]


class Profile(torch.profiler.profile):
    def __new__(cls, *, activities=None, **options):
        only_cuda = list(activities or ()) == [torch.profiler.ProfilerActivity.CUDA]
        return LogProfile() if only_cuda else super().__new__(cls)


def install():
    torch.profiler.profile = Profile
