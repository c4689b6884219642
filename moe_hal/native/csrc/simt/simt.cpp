#include "moe_hal/simt/simt.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <utility>
#include <vector>

#include "moe_hal/abi.h"
#include "moe_hal/simt/context.h"

namespace simt {
namespace {

// Each stack has as much again below it that faults, which is whole pages on any system.
constexpr size_t kStackBytes = 64 << 10;
constexpr size_t kCacheLine = 64, kCacheSets = 64;

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kFenceBytes = 0;  // The sanitizer's own fences catch reads as well.
#else
constexpr size_t kFenceBytes = 4096;
#endif
constexpr unsigned char kDirt = 0xff, kFence = 0xa5;

enum class State : char { kReady, kAtInstruction, kAtBarrier, kFinished };

class Card {
 public:
  int warp_size = 64;
  bool reversed = false;

  Error_t run(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& thread) {
    if (threads == 0 || threads > kMostThreads) return "a block must have 1 to 512 threads";
    if (blocks == 0 || blocks > kMostBlocks) return "a grid must have 1 to 2^31 - 1 blocks";
    if (shared_bytes > kMostSharedBytes) return "a block has at most 64 KiB of shared memory";
    if (!stacks_ && !map_stacks()) return "there is no memory for the threads' stacks";

    thread_ = &thread;
    shared_ = std::vector<unsigned char>(shared_bytes + 2 * kFenceBytes, kFence);
    start_fibers(threads);
    for (unsigned block = 0; block < blocks; block++) {
      blockIdx.x = reversed ? blocks - 1 - block : block;
      std::fill_n(shared_memory(), shared_bytes, kDirt);
      if (const Error_t error = run_block()) return error;
    }
    return fences_stand() ? Success : "a block wrote outside its shared memory";
  }

  unsigned char* shared_memory() { return shared_.data() + kFenceBytes; }

  void yield(State state) {
    states_[threadIdx.x] = state;
    fibers_[threadIdx.x].switch_to(scheduler_);
  }

  void issue(int lanes, WarpInstruction instruction, void* operands) {
    lanes_ = lanes;
    instruction_ = instruction;
    operands_[threadIdx.x] = operands;
    yield(State::kAtInstruction);
  }

 private:
  static void run_thread_of_each_block();

  bool map_stacks() {
    void* const memory = mmap(nullptr, 2 * kStackBytes * kMostThreads, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return false;
    char* const first = static_cast<char*>(memory) + kStackBytes;
    for (unsigned i = 0; i < kMostThreads; i++) {
      if (mprotect(first + 2 * kStackBytes * i, kStackBytes, PROT_READ | PROT_WRITE)) return false;
    }
    stacks_ = first;
    return true;
  }

  // Warps take turns from the last to the first, and their lanes from the first to the last; or all of that reversed.
  void start_fibers(unsigned threads) {
    turns_.resize(threads);
    std::iota(turns_.begin(), turns_.end(), 0);
    std::stable_sort(turns_.begin(), turns_.end(), [&](int a, int b) { return a / warp_size > b / warp_size; });
    if (reversed) std::reverse(turns_.begin(), turns_.end());
    for (unsigned i = 0; i < threads; i++) {
      // Staggered, or the stacks' tops would all compete for the same few lines of the cache.
      const size_t stagger = i * 7 % kCacheSets * kCacheLine;
      fibers_[i].start(run_thread_of_each_block, stacks_ + 2 * kStackBytes * i, kStackBytes - stagger);
    }
  }

  Error_t run_block() {
    const int threads = static_cast<int>(turns_.size());
    for (;;) {
      std::fill_n(states_, threads, State::kReady);
      for (const int thread : turns_) {
        resume(thread);
        if (states_[thread] == State::kAtInstruction && !run_warp(thread - thread % lanes_)) {
          return "only some lanes of a warp reached a matrix instruction";
        }
      }
      const int finished = count(0, threads, State::kFinished);
      if (finished == threads) return Success;
      if (finished) return "some threads of a block left while others waited at a barrier";
    }
  }

  // All the way to its barrier. Warps that kept step with each other would hide a missing one.
  bool run_warp(int first) {
    if (first + lanes_ > static_cast<int>(turns_.size())) return false;
    for (;;) {
      for (int lane = 0; lane < lanes_; lane++) resume(first + (reversed ? lanes_ - 1 - lane : lane));
      const int waiting = count(first, lanes_, State::kAtInstruction);
      if (waiting < lanes_) return waiting == 0;
      instruction_(operands_ + first);
      std::fill_n(states_ + first, lanes_, State::kReady);
    }
  }

  void resume(int thread) {
    if (states_[thread] != State::kReady) return;
    threadIdx.x = thread;
    scheduler_.switch_to(fibers_[thread]);
  }

  int count(int first, int threads, State state) const {
    return static_cast<int>(std::count(states_ + first, states_ + first + threads, state));
  }

  bool fences_stand() const {
    const auto is_fence = [](unsigned char byte) { return byte == kFence; };
    return std::all_of(shared_.begin(), shared_.begin() + kFenceBytes, is_fence) &&
           std::all_of(shared_.end() - kFenceBytes, shared_.end(), is_fence);
  }

  Context scheduler_, fibers_[kMostThreads];
  std::vector<int> turns_;
  std::vector<unsigned char> shared_;
  const std::function<void()>* thread_ = nullptr;
  char* stacks_ = nullptr;
  State states_[kMostThreads];
  void* operands_[kMostThreads];
  WarpInstruction instruction_ = nullptr;
  int lanes_ = 0;
};

Card card;
std::mutex card_in_use;
thread_local Error_t last_error = Success;
thread_local bool assertion_tripped = false;

void Card::run_thread_of_each_block() {
  for (;;) {
    (*card.thread_)();
    card.yield(State::kFinished);
  }
}

}  // namespace

Error_t GetDevice(int* index) {
  *index = 0;
  return Success;
}
Error_t SetDevice(int index) { return index == 0 ? Success : "the emulator has one card"; }
Error_t GetLastError() { return std::exchange(last_error, Success); }

void launch(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& thread) {
  const std::lock_guard<std::mutex> turn(card_in_use);
  if (const Error_t error = card.run(blocks, threads, shared_bytes, thread)) last_error = error;
}

void* shared_memory() { return card.shared_memory(); }
void wait_at_barrier() { card.yield(State::kAtBarrier); }
void issue_in_warp(int lanes, WarpInstruction instruction, void* operands) { card.issue(lanes, instruction, operands); }
void trip_assertion() { assertion_tripped = true; }
bool take_assertion() { return std::exchange(assertion_tripped, false); }

MOE_EXPORT void moe_simt_schedule(int warp_size, int reversed) {
  const std::lock_guard<std::mutex> turn(card_in_use);
  card.warp_size = warp_size;
  card.reversed = reversed;
}

}  // namespace simt
