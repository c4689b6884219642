// Each format's codes as bytes. A code's value is kUnit * (byte - kOffset), and at most kUnit * kReach in size.
//
//   kSpanWords, kParts      the words of a weight row in a span, and how many scales it has at most
//   kHasLongGroups          whether a group may be longer than a span
//   bytes(raw, step)        one vector of a span
//   depth_of(step, byte)    where in the span that byte of each lane belongs
//   nonzero(word, zero)     has a bit set unless every code in the word stands for 0, given any zero point
#pragma once

#include "gemm/integer/spans.h"

namespace moe::cpu {

// Step 2j has the even depths of word j, and step 2j + 1 the odd.
struct Nibbles {
  static constexpr int kSpanWords = 4, kParts = 1;
  static constexpr int depth_of(int step, int byte) { return step / 2 * 8 + step % 2 + 2 * byte; }

  MOE_INLINE static Words bytes(const Words* raw, int step) {
    return (step % 2 ? Words(UnsignedShorts(raw[step / 2]) >> 4) : raw[step / 2]) & 0x0F0F0F0F;
  }
};

struct Int4Bytes : Nibbles {
  static constexpr int kOffset = 8, kReach = 8;
  static constexpr float kUnit = 1;
  static constexpr bool kHasLongGroups = true;

  MOE_INLINE static Words nonzero(Words word, Words zero) { return zero >> 4 | (word ^ zero * 0x11111111u); }
};

template <int kScales>
struct Fp4Bytes : Nibbles {
  static constexpr int kOffset = 12, kReach = 12, kParts = kScales;
  static constexpr float kUnit = 0.5f;
  static constexpr bool kHasLongGroups = false;

  MOE_INLINE static Words bytes(const Words* raw, int step) {
    static constexpr uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_nibbles(kTable, Nibbles::bytes(raw, step));
  }
  MOE_INLINE static Words nonzero(Words word, Words) { return word & 0x77777777; }  // There is a negative zero too.
};

// They stay signed, unless the dot product wants them otherwise.
struct Int8Bytes {
  static constexpr int kOffset = kNarrowDots || kSignedDots ? 0 : 128, kReach = 128, kSpanWords = 8, kParts = 1;
  static constexpr float kUnit = 1;
  static constexpr bool kHasLongGroups = true;
  static constexpr int depth_of(int step, int byte) { return 4 * step + byte; }

  MOE_INLINE static Words bytes(const Words* raw, int step) { return raw[step] ^ kOffset * 0x01010101u; }
  MOE_INLINE static Words nonzero(Words word, Words) { return word; }
};

// Calls body(codes) with the bytes of a format that integers multiply.
template <class Body>
MOE_INLINE auto with_code_bytes(Format format, Body body) {
  switch (format) {
    case Format::kInt4:
      return body(Int4Bytes{});
    case Format::kMxfp4:
      return body(Fp4Bytes<1>{});
    case Format::kNvfp4:
      return body(Fp4Bytes<2>{});
    case Format::kInt8:
      return body(Int8Bytes{});
    case Format::kDense:
    case Format::kFp8:
      break;
  }
  std::abort();
}

// One span of kLanes weight rows, one to a lane.
template <int kWords>
struct SpanWords {
  static constexpr int kBytes = 4 * kWords;
  Words raw[kWords];

  MOE_INLINE void load(const char* from, int64_t stride) {
    MOE_UNROLL
    for (int word = 0; word < kWords; word += 4) load_quads(from + 4 * word, stride, raw + word);
  }

  // At an edge of the matrix too, or past it. What it lacks reads as zero.
  static SpanWords anywhere(const Matrix& matrix, int64_t row, int64_t span) {
    const int64_t bytes = std::min<int64_t>(matrix.bytes_for(matrix.columns) - span * kBytes, kBytes);
    char padded[kLanes][kBytes];
    const char* from = padded[0];
    int64_t stride = kBytes;
    if (bytes == kBytes && row + kLanes <= matrix.rows) {
      from = matrix.data.at(row, span * kBytes), stride = matrix.data.row_stride;
    } else {
      std::memset(padded, 0, sizeof padded);
      for (int64_t lane = 0; bytes > 0 && lane < lanes_for(matrix.rows - row); lane++) {
        std::memcpy(padded[lane], matrix.data.at(row + lane, span * kBytes), bytes);
      }
    }
    SpanWords words;
    words.load(from, stride);
    return words;
  }
};

}  // namespace moe::cpu
