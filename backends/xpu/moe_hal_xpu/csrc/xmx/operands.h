// How a sub-group brings an operand from memory to its registers, as fragments.
//
// An operand's `places` are its rows or columns of the result. It lies along the depth if its stored rows do, and
// across it otherwise. That and its side of the instruction pick the block message, so no operand is ever copied
// beforehand.
#pragma once

#include "moe_hal/gpu/weights.h"

#ifdef MOE_XMX_MODELLED
#include "xmx/model.h"
#else
#include "xmx/instructions.h"
#endif

namespace moe::xpu::xmx {

enum class Lies { kAlong, kAcross };
enum class Side { kLeft, kRight };

// A slice is two fragments deep, and `kCount` wide.
constexpr int kSliceDepth = 2 * kSide;
template <int kCount>
using Slice = Fragment[2][kCount];

// A matrix for each expert, or one for all.
struct Stack {
  Surface first;
  int64_t step;  // Bytes.

  MOE_INLINE Surface operator[](int32_t expert) const {
    return {first.base + expert * step, first.width, first.height, first.pitch};
  }
};

// Asks the cache for `kDepth` of 16 places.
template <int kBits, Lies kLies, int kDepth>
MOE_INLINE void prefetch_places(const Block& block, const Surface& from, int32_t place, int32_t depth) {
  constexpr int kPerMessage = kLies == Lies::kAlong ? 512 / kBits : kSide;
  MOE_XMX_UNROLL
  for (int k = 0; k < kDepth; k += kPerMessage) {
    kLies == Lies::kAlong ? prefetch(block, from, (depth + k) * kBits >> 3, place)
                          : prefetch(block, from, place * kBits >> 3, depth + k);
  }
}

// 16-bit numbers. A left operand's two places are neighbours.
template <Lies kLies, Side kFrom, int kCount>
MOE_INLINE void load_slice(const Block& block, const Surface& from, const int32_t* places, int32_t depth,
                           Slice<kCount>& to) {
  if constexpr (kLies == Lies::kAlong && kFrom == Side::kLeft) {
    load_columns(block, from, 2 * depth, places[0], to);
  } else if constexpr (kLies == Lies::kAcross && kFrom == Side::kRight) {
    MOE_XMX_UNROLL
    for (int p = 0; p < kCount; p++) load_paired_columns(block, from, 2 * places[p], depth, to[0][p], to[1][p]);
  } else {
    MOE_XMX_UNROLL
    for (int i = 0; i < 2 * kCount; i++) {
      const int32_t place = places[i % kCount], at = depth + i / kCount * kSide;
      constexpr bool kAlong = kLies == Lies::kAlong;
      load_rows(block, from, 2 * (kAlong ? at : place), kAlong ? place : at, to[i / kCount][i % kCount]);
    }
  }
}

// The operand that gives the result's columns is a class, made on the host. A sub-group `open`s it at two places, and
// then for each step of kDepth it calls `fetch` once and `decode` for each slice.
using ColumnPlaces = int32_t[2];

template <Lies kLying>
struct DenseColumns {
  static constexpr Lies kLies = kLying;
  static constexpr Side kFrom = Side::kRight;
  static constexpr int kBits = 16, kDepth = kSliceDepth;

  struct Cursor {
    Surface surface;
  };

  bool is_decodable() const { return true; }

  MOE_INLINE Cursor open(const Block&, const Surface& surface, int32_t, const ColumnPlaces&) const { return {surface}; }
  MOE_INLINE void fetch(const Block&, Cursor&, const ColumnPlaces&, int32_t) const {}
  template <class Element>
  MOE_INLINE void decode(const Block& block, Element, const Cursor& cursor, const ColumnPlaces& places, int32_t depth,
                         int, Slice<2>& to) const {
    load_slice<kLies, kFrom>(block, cursor.surface, places, depth, to);
  }
};

// A lane always decodes a run of one stored row, since a scale belongs to such a run. Along the depth that makes a
// right operand. Across it, as in backward, it makes a left one, and the sub-group computes its patch transposed.
template <class Number, Lies kLying>
class DecodedColumns {
  using Reader = WeightReader<Number>;
  using Codes = Packed<Number, 256 / Number::kBits>;
  static constexpr bool kAlong = kLying == Lies::kAlong;

 public:
  static constexpr Lies kLies = kLying;
  static constexpr Side kFrom = kAlong ? Side::kRight : Side::kLeft;
  static constexpr int kBits = Number::kBits, kDepth = kAlong ? 256 / kBits : kSliceDepth;
  // This many numbers must share their scale.
  static constexpr int kRun = Reader::kUsualGroup;

  struct Cursor {
    Surface surface;
    int32_t expert;
    typename Reader::Row rows[2];
    Codes codes[2];
    typename Reader::Factors factors[2][kDepth / kRun];
    float scales[2][kDepth / kRun];  // Made once for each run, since it branches on the scales' type.
  };

  explicit DecodedColumns(const Weight& weight) : reader_(weight), columns_(weight.columns()) {}

  bool is_decodable() const { return columns_ % kRun == 0 && reader_.template runs_are_even<kRun>(); }

  MOE_INLINE Cursor open(const Block& block, const Surface& surface, int32_t expert, const ColumnPlaces& places) const {
    Cursor cursor;
    cursor.surface = surface;
    cursor.expert = expert;
    MOE_XMX_UNROLL
    for (int i = 0; kAlong && i < 2; i++) cursor.rows[i] = lanes_row(block, cursor, places[i]);
    return cursor;
  }

  MOE_INLINE void fetch(const Block& block, Cursor& cursor, const ColumnPlaces& places, int32_t depth) const {
    MOE_XMX_UNROLL
    for (int i = 0; i < 2; i++) {
      const int32_t first_row = kAlong ? places[i] : depth + i * kSide, first_column = kAlong ? depth : places[0];
      load_rows(block, cursor.surface, first_column * kBits >> 3, first_row, cursor.codes[i]);
      const auto row = kAlong ? cursor.rows[i] : lanes_row(block, cursor, first_row);
      MOE_XMX_UNROLL
      for (int run = 0; run < kDepth / kRun; run++) {
        // Outside the matrix the codes are 0, and so must their values be.
        const int32_t column = first_column + run * kRun;
        const bool inside = kAlong ? column < columns_ : first_row + block.lane() < cursor.surface.height;
        const auto factors = reader_.factors(row, lesser(column, columns_ - kRun));
        cursor.factors[i][run] = inside ? factors : typename Reader::Factors{};
        cursor.scales[i][run] = reader_.scale_of(cursor.factors[i][run]);
      }
    }
  }

  template <class Element>
  MOE_INLINE void decode(const Block&, Element element, const Cursor& cursor, const ColumnPlaces&, int32_t, int slice,
                         Slice<2>& to) const {
    MOE_XMX_UNROLL
    for (int fragment = 0; fragment < 4; fragment++) {
      const int half = fragment / 2, place = fragment % 2, line = kAlong ? place : half;
      const int first = slice * kSliceDepth + (kAlong ? half : place) * kSide;
      MOE_XMX_UNROLL
      for (int i = 0; i < kSide; i++) {
        const float code = Reader::centred(cursor.codes[line][first + i], cursor.factors[line][first / kRun]);
        to[half][place][i] = rounded(element, code * cursor.scales[line][first / kRun]);
      }
    }
  }

 private:
  MOE_INLINE typename Reader::Row lanes_row(const Block& block, const Cursor& cursor, int32_t first) const {
    return reader_.row(cursor.expert, lesser(first + block.lane(), cursor.surface.height - 1));
  }

  Reader reader_;
  int32_t columns_;
};

}  // namespace moe::xpu::xmx
