#include "kernels/low_rank.h"

namespace moe::cpu {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr int kRanksAtOnce = 8;  // Enough independent sums to hide a multiply-add's latency.
constexpr int64_t kRowsAtOnce = 16;
constexpr int64_t kTaskColumns = 16 * kLanes;  // Enough for the hardware to find each lane's run.

Tensor transposed(const Tensor& b) {
  return {b.data, b.dtype, {b.size[0], b.size[2], b.size[1]}, {b.stride[0], b.stride[2], b.stride[1]}};
}

bool has_strided_lines(const Tensor& factor) { return factor && factor.stride[2] != 1; }

// `count` elements that are `stride` bytes apart. A whole vector is gathered in registers.
MOE_INLINE Floats gather(DType dtype, const char* from, int64_t stride, int count) {
  if (count < kLanes) return Line{const_cast<char*>(from), dtype, stride / bytes_of(dtype)}.read(0, count);
  Words words = {};
  MOE_UNROLL
  for (int lane = 0; lane < kLanes; lane++) {
    words[lane] =
        dtype == DType::kFloat32 ? load<uint32_t>(from + lane * stride) : load<uint16_t>(from + lane * stride);
  }
  if (dtype == DType::kFloat16) return widen_fp16<0>(group_shorts(words));
  return Floats(dtype == DType::kFloat32 ? words : words << 16);
}

// Some columns of a factor, one to a lane: `count` of them, from `first` in steps of `step`.
struct Lanes {
  int64_t first, step;
  int count;

  MOE_INLINE Floats read(const Tensor& factor, DType dtype, int64_t expert, int64_t r) const {
    const int64_t element = expert * factor.stride[0] + r * factor.stride[1] + first * factor.stride[2];
    return gather(dtype, factor.as<char>() + element * bytes_of(dtype), step * factor.stride[2] * bytes_of(dtype),
                  count);
  }
};

// Adds Σ_r reduced[r] · lines[r] to kVectors vectors of sums. The last has `count` columns.
template <int kVectors>
MOE_INLINE void add_lines(const Tensor& lines, DType dtype, int64_t column, int count, const float* reduced,
                          float* sums) {
  Floats updates[kVectors] = {};
  Line line = Line{lines.as<char>(), dtype, 1}.from(column);
  for (int64_t r = 0; r < lines.size[0]; r++, line = line.from(lines.stride[0])) {
    MOE_UNROLL
    for (int v = 0; v < kVectors; v++) {
      updates[v] = fma(splat(reduced[r]), line.read(v * kLanes, v + 1 < kVectors ? kLanes : count), updates[v]);
    }
  }
  MOE_UNROLL
  for (int v = 0; v < kVectors; v++) store(sums + v * kLanes, load<Floats>(sums + v * kLanes) + updates[v]);
}

Range task_columns(const Factor& factor, int64_t task) {
  return {task * kTaskColumns, std::min((task + 1) * kTaskColumns, factor.length())};
}

}  // namespace

Factor::Factor(Scratch& scratch, const Tensor& source, int64_t slots)
    : source_(source),
      is_packed_(slots && has_strided_lines(source)),
      packed_stride_(round_up(length(), kLineFloats) + kLineFloats),
      packed_(scratch.take<float>(is_packed_ ? slots * rank() * packed_stride_ : 0)) {}

Tensor Factor::lines(int64_t expert, int64_t slot) const {
  if (is_packed_) {
    return {packed_ + slot * rank() * packed_stride_, DType::kFloat32, {rank(), length(), 1}, {packed_stride_, 1, 1}};
  }
  return {Line::row_of(source_, expert).data, source_.dtype, {rank(), length(), 1}, {source_.stride[1], 1, 1}};
}

LowRank::LowRank(Scratch& scratch, const Lora& lora, int64_t rows)
    : lora_(lora),
      experts_(lora.a.size[0]),
      slots_(std::min(experts_, rows)),
      expands_at_once_(rows <= experts_ && has_strided_lines(transposed(lora.b))),
      a_(scratch, lora.a, slots_),
      b_(scratch, transposed(lora.b), expands_at_once_ ? 0 : slots_),
      slot_of_expert_(scratch.take<int32_t>(experts_)),
      expert_of_slot_(scratch.take<int32_t>(slots_)),
      expert_of_row_(scratch.take<int32_t>(lora.a ? rows : 0)),
      reduced_(scratch.take<float>(rows * a_.rank())),
      updates_{scratch.take<float>(expands_at_once_ ? rows * b_.length() : 0), b_.length()} {}

void LowRank::prepare(const SortedRows& rows, const int32_t* ends, int threads) {
  if (!lora_.a) return;
  rows_ = used_slots_ = 0;
  for (int32_t e = 0; e < experts_; e++) {
    if (ends[e] == rows_) continue;
    slot_of_expert_[e] = static_cast<int32_t>(used_slots_);
    expert_of_slot_[used_slots_++] = e;
    while (rows_ < ends[e]) expert_of_row_[rows_++] = e;
  }
  if (!rows_) return;

  const auto for_columns = [&](const Factor& factor, auto body) {
    parallel_for(threads, ceil_div(factor.length(), kTaskColumns),
                 [&](int64_t task, int) { body(task_columns(factor, task)); });
  };
  for (const Factor* factor : {&a_, &b_}) {
    if (factor->is_packed()) for_columns(*factor, [&](Range columns) { pack(*factor, columns); });
  }
  parallel_for(threads, rows_, [&](int64_t row, int) { reduce(rows, row); });
  if (expands_at_once_) for_columns(b_, [&](Range columns) { expand(columns); });
}

void LowRank::pack(const Factor& factor, Range columns) const {
  const Tensor source = factor.source(), packed = factor.lines(0, 0);
  const int64_t rank = factor.rank();
  with_float_dtype(source.dtype, [&](auto dtype) {
    for_vectors(columns.size(), [&](int64_t index, int count) __attribute__((always_inline)) {
      const Lanes lanes{columns.begin + index, 1, count};
      for (int64_t r = 0; r < rank; r++) {
        for (int64_t slot = 0; slot < used_slots_; slot++) {
          float* const line = packed.as<float>() + (slot * rank + r) * packed.stride[0];
          store(line + lanes.first, lanes.read(source, dtype, expert_of_slot_[slot], r));
        }
      }
    });
  });
}

void LowRank::reduce(const SortedRows& rows, int64_t row) const {
  const int64_t expert = expert_of_row_[row], rank = a_.rank();
  const Tensor lines = a_.lines(expert, slot_of_expert_[expert]);
  const Line input = rows[row];
  with_float_dtype(lines.dtype, [&](auto dtype) {
    for (int64_t first = 0; first < rank; first += kRanksAtOnce) {
      char* starts[kRanksAtOnce];  // Those past the rank repeat the last line.
      for (int r = 0; r < kRanksAtOnce; r++) starts[r] = Line::row_of(lines, std::min(first + r, rank - 1)).data;
      Floats sums[kRanksAtOnce] = {};
      for_vectors(a_.length(), [&](int64_t index, int count) __attribute__((always_inline)) {
        const Floats values = input.read(index, count);
        MOE_UNROLL
        for (int r = 0; r < kRanksAtOnce; r++) {
          sums[r] = fma(values, Line{starts[r], dtype, 1}.read(index, count), sums[r]);
        }
      });
      MOE_UNROLL
      for (int r = 0; r < kRanksAtOnce; r++) {
        if (first + r < rank) reduced_[row * rank + first + r] = sum_lanes(sums[r]) * static_cast<float>(lora_.scale);
      }
    }
  });
}

// Each lane walks a run of columns of its own, in address order. The hardware prefetches several such runs at once,
// which is quicker than one, and quicker than prefetching by instruction.
void LowRank::expand(Range columns) const {
  const Tensor source = b_.source();
  const int64_t rank = b_.rank(), run = columns.size() / kLanes;
  with_float_dtype(source.dtype, [&](auto dtype) {
    const auto expand_lanes = [&](Lanes lanes) __attribute__((always_inline)) {
      for (int64_t first = 0; first < rows_; first += kRowsAtOnce) {
        const int64_t count = std::min(rows_ - first, kRowsAtOnce);
        const int32_t* const experts = expert_of_row_ + first;
        const float* const reduced = reduced_ + first * rank;
        Floats updates[kRowsAtOnce];
        std::fill_n(updates, count, Floats{});
        for (int64_t r = 0; r < rank; r++) {
          for (int64_t row = 0; row < count; row++) {
            updates[row] =
                fma(splat(reduced[row * rank + r]), lanes.read(source, dtype, experts[row], r), updates[row]);
          }
        }
        for (int64_t row = 0; row < count; row++) {
          float* const to = updates_.row(first + row) + lanes.first;
          for (int lane = 0; lane < lanes.count; lane++) to[lane * lanes.step] = updates[row][lane];
        }
      }
    };
    for (int64_t index = 0; index < run; index++) expand_lanes({columns.begin + index, run, kLanes});
    if (const int left = columns.size() % kLanes) expand_lanes({columns.end - left, 1, left});
  });
}

void LowRank::add_prepared(const RowBlock& block, Range columns, Sums sums) const {
  if (expands_at_once_) {
    for (int row = 0; row < block.rows; row++) {
      const Line update = Line::of_floats(updates_.row(block.first_row + row) + columns.begin);
      for_vectors(columns.size(), [&](int64_t index, int count) {
        store(sums.row(row) + index, load<Floats>(sums.row(row) + index) + update.read(index, count));
      });
    }
    return;
  }
  const Tensor lines = b_.lines(block.expert, slot_of_expert_[block.expert]);
  with_float_dtype(lines.dtype, [&](auto dtype) {
    for (int64_t index = 0, width; index < columns.size(); index += width) {
      width = columns.size() - index >= kTileColumns ? kTileColumns : lanes_for(columns.size() - index);
      for (int row = 0; row < block.rows; row++) {
        const float* const reduced = reduced_ + (block.first_row + row) * b_.rank();
        if (width == kTileColumns) {
          add_lines<kTileVectors>(lines, dtype, columns.begin + index, kLanes, reduced, sums.row(row) + index);
        } else {
          add_lines<1>(lines, dtype, columns.begin + index, static_cast<int>(width), reduced, sums.row(row) + index);
        }
      }
    }
  });
}

}  // namespace moe::cpu
