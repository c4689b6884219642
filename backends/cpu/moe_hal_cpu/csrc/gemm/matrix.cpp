#include "gemm/matrix.h"

#include <algorithm>

namespace moe::cpu {
namespace {

// One code at the bottom of each lane.
template <class Codes>
MOE_INLINE Words read_codes(const Grid& data, int64_t row, int64_t column, int count) {
  constexpr bool kNibbles = Codes::kSteps == 8;
  if (count == kLanes && data.has_contiguous_rows()) {
    if (!kNibbles) return load_bytes(data.at(row, column));
    uint32_t words[2] = {};
    std::memcpy(words, data.at(row, column / 2), kLanes / 2);
    return (lane_numbers() < 8 ? Words{} + words[0] : Words{} + words[1]) >> Words(lane_numbers() % 8 * 4);
  }
  Words codes = {};
  for (int lane = 0; lane < count; lane++) {
    const int64_t at = column + lane;
    codes[lane] = kNibbles ? load<uint8_t>(data.at(row, at / 2)) >> at % 2 * 4 : load<uint8_t>(data.at(row, at));
  }
  return codes;
}

template <class Codes>
void decode_values(const Matrix& matrix, int64_t row, int64_t column, int64_t end, float* to) {
  const int64_t scale_row = matrix.scale_row(row);
  for (int64_t group = column / matrix.block_columns; column < end; group++) {
    const float scale = matrix.read_grid(matrix.scale, scale_row, group, 1)[0];
    const Floats zero = splat(matrix.zeros.data ? matrix.read_grid(matrix.zeros, scale_row, group, 1)[0] : 0);
    const int64_t size =
        std::min(end - group * matrix.block_columns, matrix.block_columns) - (column - group * matrix.block_columns);
    for_vectors(size, [&](int64_t index, int count) {
      const Words codes = read_codes<Codes>(matrix.data, row, column + index, count);
      const Floats values = Floats(Codes::template step<0>(codes, zero)) * Codes::kUnit * scale;
      Line::of_floats(to).write(index, count, values * matrix.factor(row));
    });
    column += size;
    to += size;
  }
}

}  // namespace

void Matrix::read_values(int64_t row, int64_t column, int64_t count, float* to) const {
  if (quantized()) {
    return with_code_decoder(format, zeros.data, [&](auto codes) {
      decode_values<decltype(codes)>(*this, row, column, column + count, to);
    });
  }
  const Line from = data.row(row).from(column);
  for_vectors(count,
              [&](int64_t index, int lanes) { Line::of_floats(to).write(index, lanes, from.read(index, lanes)); });
}

}  // namespace moe::cpu
