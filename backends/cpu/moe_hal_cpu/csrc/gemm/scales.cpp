#include "gemm/scales.h"

#include "gemm/prefetch.h"

namespace moe::cpu {
namespace {

struct ScalePacker {
  const Matrix& matrix;
  const Grid& grid;
  Range columns, groups;
  int vectors;
  Floats* to;

  // The usual layout is a dense matrix of its own, so it too is transposed as raw words and widened afterwards.
  // widen(word, step) gives each of the kSteps groups in a word.
  template <int kSteps, class Widen>
  void as_words(Widen widen) const {
    for (int v = 0; v < vectors; v++) {
      const char* from = grid.at(columns.begin + v * kLanes, groups.begin);
      Floats* next = to + v;
      for (int64_t left = groups.size(); left > 0; from += kVectorBytes) {
        Words words[kLanes];
        load_transposed(from, grid.row_stride, words, 1);
        MOE_UNROLL
        for (int word = 0; word < kLanes; word++, left -= kSteps, next += kSteps * vectors) {
          if (word % 4 == 0 && left <= 0) break;
          unrolled<kSteps>([&](auto step) __attribute__((always_inline)) {
            next[step * vectors] = Floats(widen(words[word], step));
          });
        }
      }
    }
  }

  template <class Codes>
  void as_floats() const {
    as_words<Codes::kSteps>([](Words word, auto step) { return Codes::template step<step>(word, Floats{}); });
  }

  // A grid that is transposed, or has one scale to a row, is in a panel's layout already.
  void as_they_lie(float unit) const {
    const Grid turned = grid.transposed();
    for (int64_t group = 0; group < groups.size(); group++) {
      __builtin_prefetch(turned.at(groups.begin + group, columns.end) + kCacheLine);
      for (int v = 0; v < vectors; v++) {
        const int64_t first = columns.begin + v * kLanes;
        const int count = lanes_for(columns.end - first);
        const Floats values = count > 0 ? matrix.read_grid(turned, groups.begin + group, first, count) : Floats{};
        to[group * vectors + v] = values * unit;
      }
    }
  }

  void in_any_layout(float unit) const {
    for (int64_t group = 0; group < groups.size(); group += kLanes) {
      const int count = lanes_for(groups.size() - group);
      for (int v = 0; v < vectors; v++) {
        const int64_t first = columns.begin + v * kLanes, size = lanes_for(columns.end - first);
        const auto read = [&](int64_t row) {
          return matrix.read_grid(grid, matrix.scale_row(row), groups.begin + group, count) * unit;
        };
        if (size > 0 && matrix.scale_row(first) == matrix.scale_row(first + size - 1)) {
          const Floats shared = read(first);
          for (int i = 0; i < count; i++) to[(group + i) * vectors + v] = splat(shared[i]);
          continue;
        }
        Floats rows[kLanes] = {};
        for (int i = 0; i < size; i++) rows[i] = read(first + i);
        load_transposed(reinterpret_cast<char*>(rows), kVectorBytes, reinterpret_cast<Words*>(to) + group * vectors + v,
                        vectors);
      }
    }
  }

  void run(float unit) const {
    if (matrix.block_rows == 1 && grid.transposed().has_contiguous_rows()) return as_they_lie(unit);
    // A square may run on into the next row, but not out of the tensor.
    const int64_t bytes = round_up(groups.size() * bytes_of(grid.dtype), kVectorBytes);
    const bool usual = matrix.block_rows == 1 && unit == 1 && grid.has_contiguous_rows() &&
                       columns.size() == vectors * kLanes && grid.end - grid.at(columns.end - 1, groups.begin) >= bytes;
    if (!usual) return in_any_layout(unit);
    if (grid.dtype == DType::kFloat32) return as_floats<Plain>();
    if (grid.dtype == DType::kBfloat16) return as_floats<Bf16>();
    if (grid.dtype == DType::kFloat16) return as_floats<Fp16>();
    if (matrix.format == Format::kNvfp4) {
      return as_words<4>([](Words word, auto step) { return Floats(Fp8::step<step>(word, Floats{})) * Fp8::kUnit; });
    }
    as_words<4>([&](Words word, auto step) { return matrix.widen_bytes(word >> 8 * step & 0xFF); });
  }
};

}  // namespace

void GroupScales::gather(const Matrix& matrix, Range columns, Range groups, int vectors, float unit) {
  ScalePacker{matrix, matrix.scale, columns, groups, vectors, scales}.run(unit);
  if (matrix.zeros.data) ScalePacker{matrix, matrix.zeros, columns, groups, vectors, zeros}.run(1);
}

void GroupScales::gather_segments(const Matrix& matrix, Range columns, Range segments, int64_t depth, int vectors,
                                  float unit) {
  const int64_t group_depth = std::min(matrix.block_columns, matrix.columns);
  if (group_depth <= depth) return gather(matrix, columns, segments, vectors, unit);
  const int64_t per_group = ceil_div(group_depth, depth);
  const Range groups{segments.begin / per_group, ceil_div(segments.end, per_group)};
  gather(matrix, columns, groups, vectors, unit);
  for (int64_t group = groups.end - 1, segment = segments.end - 1; segment > segments.begin; segment--) {
    group -= segment < group * per_group;
    const int64_t source = (group - groups.begin) * vectors, target = (segment - segments.begin) * vectors;
    for (int v = 0; v < vectors; v++) {
      scales[target + v] = scales[source + v];
      zeros[target + v] = zeros[source + v];
    }
  }
}

}  // namespace moe::cpu
