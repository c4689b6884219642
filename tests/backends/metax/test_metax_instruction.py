"""The emulator's matrix instruction has the layout that MetaX's own kernels assume."""

import ctypes

import pytest
import torch

from moe_hal.native import build, simt
from moe_hal_metax.dialect import DIALECT

ONE_WARP = """
#include "dialect.h"
using namespace moe::cuda_dialect;
MOE_EXPORT void issue(int is_fp16, const FourHalves* a, const FourHalves* b, FourFloats* c) {
  simt::launch(1, 64, 0, [&] {
    const int lane = threadIdx.x;
    c[lane] = (is_fp16 ? MOE_MMA(f16) : MOE_MMA(bf16))(a[lane], b[lane], c[lane]);
  });
}
"""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_lane_holds_its_published_elements(tmp_path, dtype):
    (tmp_path / "one_warp.cpp").write_text(ONE_WARP)
    library = build(simt.recipe("metax-warp", DIALECT.directory, (str(tmp_path / "one_warp.cpp"),)))
    a, b, c = torch.randint(-9, 10, (3, 16, 16)).float()
    lane = torch.arange(64)[:, None]
    line, level = lane % 16, 4 * (lane // 16) + torch.arange(4)
    fragments = a[line, level].to(dtype), b[level, line].to(dtype), c[level, line]
    ctypes.CDLL(str(library)).issue(dtype == torch.float16, *(ctypes.c_void_p(each.data_ptr()) for each in fragments))
    assert fragments[2].equal((a @ b + c)[level, line])
