// Large fresh buffers.
#pragma once

#include <sys/mman.h>

#include <cstring>

#include "threads.h"

namespace moe::cpu {

// Faulting a fresh buffer in by 4 KiB pages takes longer than filling it. This is only a hint, and may be refused.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline void prefer_huge_pages(const Tensor& out) { prefer_huge_pages(out.data, out.count() * bytes_of(out.dtype)); }

// Zeroes a contiguous matrix from row `first` on.
inline void zero_rows_from(const Launch& launch, const Tensor& out, int64_t first) {
  const int64_t rows = out.size[0] - first, bytes = out.size[1] * bytes_of(out.dtype);
  parallel_for(team_size(launch, 1.0 * rows * out.size[1]), rows,
               [&](int64_t row, int) { std::memset(out.as<char>() + (first + row) * bytes, 0, bytes); });
}

}  // namespace moe::cpu
