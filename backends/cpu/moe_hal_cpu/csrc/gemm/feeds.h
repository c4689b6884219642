// A *feed* is how streamed codes wait between transposing and multiplying. It puts squares of codes into a ring, and
// gives back the operand of any step.
//
//   put(from, stride, to)            one square of kSquareSteps steps, for one vector of the streams
//   offset(step)                     in bytes; for steps with no bit in common, offsets add
//   operand<kStep>(at, word, zero)   kStep steps on from `at`; `word` is the feed's own between calls
//   span_chains(rows)                how many chains run side by side: 1, 2 or 4, since more run out of pointers
//   unrolled_steps(rows)             how many steps make a turn of the inner loop
//   kDecodes                         whether `put` decodes, as well as transposing
//   kQuartersFetched                 the share of the prefetching that goes with `put`
#pragma once

#include "gemm/decoders.h"

namespace moe::cpu {

constexpr int kCodeStreams = 16;
constexpr int kCodeVectors = kCodeStreams / kLanes;

// Raw words, which are decoded in registers.
template <class Codes>
struct WordFeed {
  static constexpr int kSquareSteps = kLanes * Codes::kSteps, kQuartersFetched = 1;
  static constexpr bool kDecodes = false, kHasZeros = Codes::kHasZeros;

  // As many as leave twelve registers for decoding.
  static constexpr int span_chains(int rows) {
    const int fitting = (kRegisters == 32 ? 16 : 4) / (rows * kCodeVectors);
    return fitting >= 4 ? 4 : fitting >= 2 ? 2 : 1;
  }
  // With more rows, one word is work enough, and much quicker to compile.
  static constexpr int unrolled_steps(int rows) { return rows > 2 ? Codes::kSteps : kChunkSteps; }

  MOE_INLINE static void put(const char* from, int64_t stride, Words* to) {
    load_transposed(from, stride, to, kCodeVectors);
  }

  static constexpr uint64_t offset(uint64_t step) { return step / Codes::kSteps * kCodeVectors * kVectorBytes; }

  template <int kStep>
  MOE_INLINE static Words operand(const char* at, Words& word, Floats zero) {
    if (kStep % Codes::kSteps == 0) word = opaque(load<Words>(at + offset(kStep)));
    return Codes::template step<kStep % Codes::kSteps>(word, zero);
  }
};

#ifdef MOE_FEEDS_FP16
// fp16 operands, of which one instruction decodes twice as many, and which are widened as they are loaded.
// The low half of a vector holds a step from the first half of its square, and the high half one from the second.
template <class Codes>
struct Fp16Feed {
  static constexpr int kSquareSteps = kLanes * Codes::kSteps, kQuartersFetched = 2;
  static constexpr int kShortSteps = Codes::kSteps / 2, kHalfSteps = kSquareSteps / 2;
  static constexpr bool kDecodes = true, kHasZeros = Codes::kHasZeros, kIsFp8 = std::is_same_v<Codes, Fp8>;

  // Up to twelve sums, or eight beside zero points. Four of a wider format's long chains would crowd the L1 cache.
  static constexpr int span_chains(int rows) {
    if (rows == 1 && Codes::kSteps == 8) return 4;
    return 2 * rows * kCodeVectors <= (kHasZeros ? 8 : 12) ? 2 : 1;
  }
  // Unrolled further, GCC spills sums.
  static constexpr int unrolled_steps(int rows) { return rows > 5 ? 2 : rows > 2 ? 4 : kChunkSteps; }

  MOE_INLINE static void put(const char* from, int64_t stride, Words* to) {
    if constexpr (kIsFp8) {
      // Looking for NaN takes half as long as decoding it.
      Words highest = {};
      put_as<FiniteFp8>(from, stride, to, [&](Words codes) { highest = max_bytes(highest, codes | 0x80808080); });
      if (__builtin_expect(!has_full_byte(highest), 1)) return;
      asm("" ::: "memory");  // Or GCC would keep the whole square alive for this rare case.
    }
    put_as<Codes>(from, stride, to, [](Words) {});
  }

  template <class As, class Inspect>
  MOE_INLINE static void put_as(const char* from, int64_t stride, Words* to, Inspect inspect) {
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
    // With zero points, the table is still that of plain int4.
    return Words(kHasZeros ? value - (zero - 8) : value);
  }
};

// Raw words of two bf16 values. To leave the registers to the sums, each is read twice, and shifted rather than masked.
struct Bf16Feed : WordFeed<Bf16> {
  static constexpr int span_chains(int rows) { return Fp16Feed<Fp16>::span_chains(rows); }
  static constexpr int unrolled_steps(int rows) { return Fp16Feed<Fp16>::unrolled_steps(rows); }

  template <int kStep>
  MOE_INLINE static Words operand(const char* at, Words&, Floats) {
    if (kStep % 2 == 0) return load<Words>(at + offset(kStep)) << 16;
    asm("" : "+r"(at));  // Or GCC would keep the word from the step before.
    return opaque(load<Words>(at + offset(kStep)) >> 16) << 16;
  }
};

// int4 is so cheap to decode that a lone row does not repay the longer way.
template <class Codes, int kRows>
using FeedFor = std::conditional_t<
    std::is_same_v<Codes, Bf16>, Bf16Feed,
    std::conditional_t<std::is_base_of_v<NibbleDecoder<Int4>, Codes> && kRows == 1, WordFeed<Codes>, Fp16Feed<Codes>>>;
#else
template <class Codes, int kRows>
using FeedFor = WordFeed<Codes>;
#endif

}  // namespace moe::cpu
