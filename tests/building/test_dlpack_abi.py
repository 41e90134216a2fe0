"""The native module declares torch's DLPack structs itself, and finds torch's lazy flags."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import fused_optim

SAME_LAYOUT = """
#include <cstddef>
#include <ATen/dlpack.h>
#include "bindings/dlpack.h"
using namespace fused::dlpack;

#define SAME(Ours, Theirs, ours, theirs) static_assert( \\
    offsetof(Ours, ours) == offsetof(Theirs, theirs) \\
    && sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs));
#define SAME_IN_TENSOR(field) SAME(Tensor, DLTensor, field, field)
#define SAME_IN_API(ours, theirs) SAME(ExchangeApi, DLPackExchangeAPI, ours, theirs)

static_assert(sizeof(Tensor) == sizeof(DLTensor));
SAME_IN_TENSOR(data) SAME_IN_TENSOR(device.device_type) SAME_IN_TENSOR(device.device_id)
SAME_IN_TENSOR(ndim) SAME_IN_TENSOR(dtype.code) SAME_IN_TENSOR(dtype.bits)
SAME_IN_TENSOR(shape) SAME_IN_TENSOR(strides) SAME_IN_TENSOR(byte_offset)
SAME_IN_API(major, header.version.major)
SAME_IN_API(dltensor_from_py_object_no_sync, dltensor_from_py_object_no_sync)
SAME_IN_API(current_work_stream, current_work_stream)
static_assert(kMajorVersion == DLPACK_MAJOR_VERSION);
static_assert(kCpu == kDLCPU && kCuda == kDLCUDA && kPinnedCpu == kDLCUDAHost);
static_assert(kInt == kDLInt && kUnsigned == kDLUInt);
static_assert(kFloat == kDLFloat && kBfloat == kDLBfloat && kComplex == kDLComplex);
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_structs_match_the_header_of_the_installed_torch():
    folders = [Path(torch.__file__).parent / "include", Path(__file__).parents[2] / "csrc"]
    command = ["c++", "-std=c++20", "-fsyntax-only", *(f"-I{f}" for f in folders), "-xc++", "-"]
    done = subprocess.run(command, input=SAME_LAYOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_lazy_flags_are_found_in_the_installed_torch():
    assert fused_optim._torch_compat.reads_lazy_flags
