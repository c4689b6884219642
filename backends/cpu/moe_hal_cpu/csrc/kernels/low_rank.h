// One adapter's part in kernels/fused_experts.cpp: scale · rows · aᵀ · bᵀ, which joins a GEMM's sums as a bias does.
//
// Both factors are read as r lines along their long axis, in fp32 arithmetic. Lines that are not contiguous are packed
// first, for the experts that have rows. PEFT makes the expert the fastest axis, so one expert's lines run through all
// of the factor. Every expert is therefore served from a few columns before the next are read, and memory is crossed
// once. With no more rows than experts, `b` is multiplied as it is gathered. Each way gives the same bits.
#pragma once

#include "gemm/schedule.h"

namespace moe::cpu {

// The sorted rows of a GEMM. Row n is `values[order[n] / top_k]`, or with no `order`, `values[n]`.
struct SortedRows {
  const Tensor& values;
  const int32_t* order;
  int64_t top_k;

  Line operator[](int64_t row) const { return Line::row_of(values, order ? order[row] / top_k : row); }
};

// A factor as [E, r, length].
class Factor {
 public:
  // Takes room to pack this many experts, if the lines are not contiguous.
  Factor(Scratch& scratch, const Tensor& source, int64_t slots);

  int64_t rank() const { return source_.size[1]; }
  int64_t length() const { return source_.size[2]; }
  bool is_packed() const { return is_packed_; }
  // Contiguous lines for the expert in this slot, as an [r, length] tensor.
  Tensor lines(int64_t expert, int64_t slot) const;
  const Tensor& source() const { return source_; }

 private:
  const Tensor source_;
  const bool is_packed_;
  // The extra cache line keeps the lines from falling into one cache set.
  const int64_t packed_stride_;
  float* const packed_;
};

class LowRank {
 public:
  // For up to `rows` rows at a time. With no adapter in `lora`, it takes nothing and does nothing.
  LowRank(Scratch& scratch, const Lora& lora, int64_t rows);

  // `ends` are where each expert's rows end.
  void prepare(const SortedRows& rows, const int32_t* ends, int threads);
  void add(const RowBlock& block, Range columns, Sums sums) const {
    if (lora_.a) add_prepared(block, columns, sums);
  }

 private:
  void pack(const Factor& factor, Range columns) const;
  void reduce(const SortedRows& rows, int64_t row) const;
  void expand(Range columns) const;
  void add_prepared(const RowBlock& block, Range columns, Sums sums) const;

  const Lora& lora_;
  const int64_t experts_, slots_;
  const bool expands_at_once_;
  const Factor a_, b_;
  int32_t *const slot_of_expert_, *const expert_of_slot_, *const expert_of_row_;
  float* const reduced_;  // [rows, r], scaled.
  const Sums updates_;    // [rows, out], if it expands at once.
  int64_t rows_ = 0, used_slots_ = 0;
};

}  // namespace moe::cpu
