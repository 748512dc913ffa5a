"""The ranges of kernels/common/sequence.h, against a table of which rows see which keys."""

import ctypes
import itertools

import pytest
import torch

from tuner.backends import cxx
from tuner.backends.compiler import Source
from tuner.backends.cpu import CpuBackend

SOURCE = """\
#include "common/sequence.h"

#define EXPORT(name)                                                             \\
  extern "C" void name(const int* sizes, int first, int last, Range* answer) {   \\
    AttentionArgs args{};                                                        \\
    args.q_len = sizes[0], args.kv_len = sizes[1];                               \\
    args.band_first = sizes[2], args.band_last = sizes[3];                       \\
    *answer = Sequence::dense(args, 0).name(first, last);                        \\
  }
EXPORT(keys_seen_by_any) EXPORT(keys_seen_by_all) EXPORT(rows_seeing_any) EXPORT(rows_seeing_all)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path, host = tmp_path_factory.mktemp("sequence") / "sequence.cpp", CpuBackend(threads=1)
    path.write_text(SOURCE)
    return host.load(cxx.build(Source(path, (), host.device.vendor, host.device.arch)).code)


@pytest.mark.parametrize(
    ("name", "axis", "combine"),
    [
        ("keys_seen_by_any", 0, torch.any),
        ("keys_seen_by_all", 0, torch.all),
        ("rows_seeing_any", 1, torch.any),
        ("rows_seeing_all", 1, torch.all),
    ],
)
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 5), (5, 1), (4, 4), (3, 6), (6, 3)])
def test_every_band_and_every_run_of_rows_or_keys(library, name, axis, combine, q_len, kv_len):
    distance = torch.arange(kv_len) - torch.arange(q_len)[:, None]
    answer = (ctypes.c_int * 2)()
    for band in itertools.combinations_with_replacement(range(-q_len, kv_len + 1), 2):
        sees = (band[0] <= distance) & (distance <= band[1])
        sizes = (ctypes.c_int * 4)(q_len, kv_len, *band)
        for first, last in itertools.combinations_with_replacement(range(sees.shape[axis]), 2):
            getattr(library, name)(sizes, first, last, answer)
            expected = combine(sees.narrow(axis, first, last - first + 1), axis)
            indices = expected.nonzero().flatten().tolist()
            assert list(range(*answer)) == indices, (band, first, last)
