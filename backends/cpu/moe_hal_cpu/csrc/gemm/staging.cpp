#include "gemm/staging.h"

#include "gemm/prefetch.h"
#include "simd/interleave.h"

namespace moe::cpu {
namespace {

// Narrow, since byte shuffles are quick only within 128 bits.
using Bytes = uint8_t __attribute__((vector_size(16)));

// A patch reads this many bytes from each of kCacheLine runs, and writes a cache line to each of as many rows.
constexpr int64_t kPatchRows = 256;
// How many runs ahead to prefetch. Each is on a page of its own, where hardware prefetchers do not follow.
constexpr int64_t kRunsAhead = 16;

// Some of a matrix's bytes.
struct Region {
  Range rows, bytes;
};

Region region_of(const Strip& strip) {
  const Matrix& matrix = strip.matrix;
  if (!matrix.sums_down_columns) return {strip.columns, {0, matrix.bytes_for(matrix.columns)}};
  return {{0, matrix.rows}, {matrix.bytes_for(strip.columns.begin), matrix.bytes_for(strip.columns.end)}};
}

// Four runs at a time become a run of words, which are then transposed like any others.
void transpose_patch(const char* from, int64_t stride, int64_t rows, int64_t bytes, char* to, int64_t to_stride) {
  constexpr int64_t kWordsStride = 4 * kPatchRows + kCacheLine;  // The extra line spreads them over the cache's sets.
  alignas(kCacheLine) char words[kCacheLine / 4][kWordsStride];
  for (int64_t word = 0; word < bytes / 4; word++, from += 4 * stride) {
    for (int64_t row = 0; row < rows; row += sizeof(Bytes)) {
      const char* const ahead = from + (kRunsAhead + row % kCacheLine / sizeof(Bytes)) * stride;
      __builtin_prefetch(ahead + (row & -kCacheLine));
      interleave_four<Bytes>(from + row, stride, &words[word][4 * row]);
    }
  }
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t byte = 0; byte < bytes; byte += kVectorBytes) {
      for_transposed(&words[byte / 4][4 * row], kWordsStride, [&](int i, Words codes) __attribute__((always_inline)) {
        store(to + (row + i) * to_stride + byte, codes);
      });
    }
  }
}

void copy_bytewise(const Grid& data, Region part, char* to, int64_t to_stride) {
  for (int64_t row = part.rows.begin; row < part.rows.end; row++) {
    for (int64_t byte = part.bytes.begin; byte < part.bytes.end; byte++) {
      to[row * to_stride + byte] = *data.at(row, byte);
    }
  }
}

}  // namespace

Strip staged_view(const Strip& strip, const char* buffer) {
  const auto [rows, bytes] = region_of(strip);
  Strip view = strip;
  view.matrix.data = {buffer - rows.begin * bytes.size() - bytes.begin, DType::kByte, bytes.size(), 1,
                      buffer + rows.size() * bytes.size()};
  return view;
}

void stage(const Strip& strip, char* buffer) {
  const auto [rows, bytes] = region_of(strip);
  Grid data = strip.matrix.data;
  data.data = data.at(rows.begin, bytes.begin);
  const int64_t width = bytes.size();
  const int64_t whole_rows = data.row_stride == 1 ? rows.size() & -int64_t{sizeof(Bytes)} : 0;
  const int64_t whole_bytes = width & -kVectorBytes;
  for (int64_t row = 0; row < whole_rows; row += kPatchRows) {
    for (int64_t byte = 0; byte < whole_bytes; byte += kCacheLine) {
      transpose_patch(data.at(row, byte), data.column_stride, std::min(kPatchRows, whole_rows - row),
                      std::min(kCacheLine, whole_bytes - byte), buffer + row * width + byte, width);
    }
  }
  copy_bytewise(data, {{0, whole_rows}, {whole_bytes, width}}, buffer, width);
  copy_bytewise(data, {{whole_rows, rows.size()}, {0, width}}, buffer, width);
}

}  // namespace moe::cpu
