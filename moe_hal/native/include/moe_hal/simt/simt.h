// Runs kernels of the CUDA dialect on the CPU: one block at a time, with a fiber for each of its threads.
//
// A thread runs alone from one barrier to the next. So a missing barrier makes some thread read too early in one of the
// two orders that `moe_simt_schedule` offers, and shared memory starts every block as NaN to make that show. There are
// no shuffles or votes: a kernel that compiles here cannot depend on their masks. Lanes wait for each other only at a
// matrix instruction, and then their warp runs alone to the next barrier.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, blocks)

namespace simt {

// The strictest limits among the cards that we know, which are MetaX's.
constexpr unsigned kMostThreads = 512, kMostBlocks = INT32_MAX;
constexpr size_t kMostSharedBytes = 64 << 10;

struct Index {
  unsigned x;
};

// The runtime's names, without their prefix. An error is its own description.
using Stream_t = void*;
using Error_t = const char*;
constexpr Error_t Success = nullptr;
Error_t GetDevice(int* card);
Error_t SetDevice(int card);
Error_t GetLastError();
inline const char* GetErrorString(Error_t error) { return error; }

// Returns when the grid is done. Launches from several host threads take turns.
void launch(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& thread);

void* shared_memory();
void wait_at_barrier();

// Waits until all lanes of the thread's warp have issued `instruction`, which then runs once on the operands of each.
using WarpInstruction = void (*)(void* const* operands_by_lane);
void issue_in_warp(int lanes, WarpInstruction instruction, void* operands);

// An assertion leaves a mark for the host thread that launched the kernel, and the kernel goes on.
void trip_assertion();
bool take_assertion();

}  // namespace simt

inline simt::Index threadIdx, blockIdx;

inline void __syncthreads() { simt::wait_at_barrier(); }

inline int atomicAdd(int* address, int value) {
  const int old = *address;
  *address = old + value;
  return old;
}
