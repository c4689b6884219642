// A packer transposes streamed weights into the ring buffer, and reads any step's operand back from it. It has:
//
//   pack(from, stride, to)           packs one square, of kSquareSteps steps, for one vector of the streams
//   offset(step)                     a step's place in bytes; offset(a | b) is offset(a) + offset(b) if a & b is 0
//   operand<kStep>(at, word, zero)   the operand kStep steps after `at`; `word` caches a load between calls
//   interleaved_segments(rows)       how many segments run side by side: 1, 2 or 4, since more run out of pointers
//   unrolled_steps(rows)             the steps in one iteration of the inner loop
//   kDecodes                         whether `pack` decodes, as well as transposing
//   kPrefetchQuarters                how many quarters of the prefetches are issued while packing
#pragma once

#include "gemm/decoders.h"

namespace moe::cpu {

constexpr int kCodeStreams = 16;
constexpr int kCodeVectors = kCodeStreams / kLanes;

// Raw words, which are decoded in registers.
template <class Codes>
struct WordPacker {
  static constexpr int kSquareSteps = kLanes * Codes::kSteps, kPrefetchQuarters = 1;
  static constexpr bool kDecodes = false, kHasZeros = Codes::kHasZeros;

  // As many as leave twelve registers for decoding.
  static constexpr int interleaved_segments(int rows) {
    const int fitting = (kLanes == 16 ? 16 : 4) / (rows * kCodeVectors);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
  }
  // With more rows or narrow vectors, one word is work enough, and much quicker to compile.
  static constexpr int unrolled_steps(int rows) { return rows > 2 || kLanes == 4 ? Codes::kSteps : kChunkSteps; }

  MOE_INLINE static void pack(const char* from, int64_t stride, Words* to) {
    load_transposed(from, stride, to, kCodeVectors);
  }

  static constexpr uint64_t offset(uint64_t step) { return step / Codes::kSteps * kCodeVectors * kVectorBytes; }

  template <int kStep>
  MOE_INLINE static Words operand(const char* at, Words& word, Floats zero) {
    if (kStep % Codes::kSteps == 0) word = opaque(load<Words>(at + offset(kStep)));
    return Codes::template step<kStep % Codes::kSteps>(word, zero);
  }
};

#ifdef MOE_PACKS_FP16
// fp16 operands, of which one instruction decodes twice as many, and which are widened as they are loaded.
// The low half of a vector holds a step from the first half of its square, and the high half one from the second.
template <class Codes>
struct Fp16Packer {
  static constexpr int kSquareSteps = kLanes * Codes::kSteps, kPrefetchQuarters = 2;
  static constexpr int kShortSteps = Codes::kSteps / 2, kHalfSteps = kSquareSteps / 2;
  static constexpr bool kDecodes = true, kHasZeros = Codes::kHasZeros, kIsFp8 = std::is_same_v<Codes, Fp8>;

  // Registers hold twelve sums, or eight beside zero points. Only 4-bit codes fit four segments in the L1 cache.
  static constexpr int interleaved_segments(int rows) {
    if (rows == 1 && Codes::kSteps == 8) return 4;
    return 2 * rows * kCodeVectors <= (kHasZeros ? 8 : 12) ? 2 : 1;
  }
  // Unrolled further, GCC spills sums.
  static constexpr int unrolled_steps(int rows) { return rows > 5 ? 2 : rows > 2 ? 4 : kChunkSteps; }

  MOE_INLINE static void pack(const char* from, int64_t stride, Words* to) {
    if constexpr (kIsFp8) {
      // Decode as if there were no NaN, and start again if there was one. That check costs half as much as handling it.
      Words highest = {};
      pack_as<FiniteFp8>(from, stride, to, [&](Words codes) { highest = max_bytes(highest, codes | 0x80808080); });
      if (__builtin_expect(!has_full_byte(highest), 1)) return;
      asm("" ::: "memory");  // Or GCC would keep the whole square alive for this rare case.
    }
    pack_as<Codes>(from, stride, to, [](Words) {});
  }

  template <class As, class Inspect>
  MOE_INLINE static void pack_as(const char* from, int64_t stride, Words* to, Inspect inspect) {
    for_transposed_shorts(from, stride, [&](int index, Words shorts) __attribute__((always_inline)) {
      inspect(shorts);
      unrolled<kShortSteps>([&](auto step) __attribute__((always_inline)) {
        to[(index * kShortSteps + step) * kCodeVectors] = As::template as_fp16<step>(shorts);
      });
    });
  }

  static constexpr uint64_t offset(uint64_t step) {
    const uint64_t vector = step / kSquareSteps * kHalfSteps + step % kHalfSteps;
    return vector * kCodeVectors * kVectorBytes + step / kHalfSteps % 2 * kVectorBytes / 2;
  }

  template <int kStep>
  MOE_INLINE static Words operand(const char* at, Words&, Floats zero) {
    const Floats value = load_fp16(at + offset(kStep));
    // `as_fp16` has already subtracted plain int4's zero point of 8.
    return Words(kHasZeros ? value - (zero - 8) : value);
  }
};

// Raw words of two bf16 values. To leave the registers to the sums, each is read twice, and shifted rather than masked.
struct Bf16Packer : WordPacker<Bf16> {
  static constexpr int interleaved_segments(int rows) { return Fp16Packer<Fp16>::interleaved_segments(rows); }
  static constexpr int unrolled_steps(int rows) { return Fp16Packer<Fp16>::unrolled_steps(rows); }

  template <int kStep>
  MOE_INLINE static Words operand(const char* at, Words&, Floats) {
    if (kStep % 2 == 0) return load<Words>(at + offset(kStep)) << 16;
    asm("" : "+r"(at));  // Or GCC would keep the word from the step before.
    return opaque(load<Words>(at + offset(kStep)) >> 16) << 16;
  }
};

// int8 is quicker to decode in registers than through fp16, and for one row so is int4.
template <class Codes, int kRows>
constexpr bool kDecodesInRegisters =
    std::is_same_v<Codes, Int8> || (std::is_base_of_v<NibbleDecoder<Int4>, Codes> && kRows == 1);

template <class Codes, int kRows>
using PackerFor =
    std::conditional_t<std::is_same_v<Codes, Bf16>, Bf16Packer,
                       std::conditional_t<kDecodesInRegisters<Codes, kRows>, WordPacker<Codes>, Fp16Packer<Codes>>>;
#else
template <class Codes, int kRows>
using PackerFor = WordPacker<Codes>;
#endif

}  // namespace moe::cpu
