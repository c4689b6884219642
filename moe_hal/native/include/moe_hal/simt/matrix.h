// Models a warp's matrix instruction, lane for lane.
//
// `Fragments` is the vendor's table. It has `kLanes`, the `kColumns` of B and C, and `a`, `b` and `c` (lane, i), which
// give the place of a lane's element in each matrix. A is 16 by 16.
#pragma once

#include <cstring>

#include "moe_hal/simt/simt.h"

namespace simt {

struct Element {
  int row, column;
};

struct MatrixOperands {
  const void *a, *b;
  float* c;
};

template <class Fragments, class Half>
void run_matrix_instruction(void* const* lanes) {
  constexpr int kSide = 16, kLanes = Fragments::kLanes;
  constexpr int kOfA = kSide * kSide / kLanes, kOfB = kSide * Fragments::kColumns / kLanes;
  typedef float Row __attribute__((vector_size(kSide * sizeof(float))));
  Row a[kSide] = {}, b[kSide] = {}, c[kSide] = {};
  const auto put = [](Row* matrix, Element at, float value) { matrix[at.row][at.column] = value; };
  const auto decoded = [](const void* halves, int i) {
    uint16_t bits;
    std::memcpy(&bits, static_cast<const char*>(halves) + i * sizeof bits, sizeof bits);
    return Half::decode(bits);
  };

  for (int lane = 0; lane < kLanes; lane++) {
    const auto& mine = *static_cast<const MatrixOperands*>(lanes[lane]);
    for (int i = 0; i < kOfA; i++) put(a, Fragments::a(lane, i), decoded(mine.a, i));
    for (int i = 0; i < kOfB; i++) put(b, Fragments::b(lane, i), decoded(mine.b, i));
    for (int i = 0; i < kOfB; i++) put(c, Fragments::c(lane, i), mine.c[i]);
  }
  for (int row = 0; row < kSide; row++) {
    Row products = {};
    for (int level = 0; level < kSide; level++) products += a[row][level] * b[level];
    c[row] += products;
  }
  for (int lane = 0; lane < kLanes; lane++) {
    for (int i = 0; i < kOfB; i++) {
      const Element at = Fragments::c(lane, i);
      static_cast<const MatrixOperands*>(lanes[lane])->c[i] = c[at.row][at.column];
    }
  }
}

// C += A · B, in fp32. Every lane of a warp calls it with its own elements, which for A and B are `Half`s.
template <class Fragments, class Half>
__attribute__((noinline)) void multiply_matrices(const void* a, const void* b, float* c) {
  MatrixOperands mine = {a, b, c};
  issue_in_warp(Fragments::kLanes, run_matrix_instruction<Fragments, Half>, &mine);
}

}  // namespace simt
