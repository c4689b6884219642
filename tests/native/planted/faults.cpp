// A backend whose one kernel reverses each row, or commits the fault that `plant` names. It reports through the same
// `Device` and binding as the real kernels.

#include <string>

#include "moe_hal/cuda_dialect/mma_sync.h"

namespace moe::cuda_dialect {
namespace {

std::string fault;

void issue_matrix_instruction() {
  float sums[4] = {};
  MmaSync::multiply<Float16>({}, {}, sums);
}

struct Reverse {
  struct Shared {
    float values[kThreads];
  };
  const float* from;
  float* to;

  void operator()(const Block& block, Shared& shared) const {
    const int me = block.thread(), start = static_cast<int>(block.index()) * kThreads;
    float* volatile const values = shared.values;
    if (fault == "early exit" && me == 3) return;
    if (fault == "part of a warp" && me != 3) issue_matrix_instruction();
    values[me] = from[start + me + (fault == "global overrun")];
    if (fault == "shared overrun") values[me + 1] = 0;
    if (fault == "shared underrun") values[me - 1] = 0;
    if (fault == "misaligned load") to[0] = static_cast<float>(*reinterpret_cast<const volatile int64_t*>(from + 1));
    if (fault != "missing barrier") block.sync();
    to[start + me] = values[kThreads - 1 - me];
  }
};

// Passes a value from one thread to another with no barrier.
struct Handoff {
  struct Shared {
    float value;
  };
  float* to;
  int writer, reader;

  void operator()(const Block& block, Shared& shared) const {
    if (block.thread() == writer) shared.value = 1;
    if (block.thread() == reader) *to = shared.value;
  }
};

// One warp reads after its first instruction what another writes after its second, with no barrier.
struct Overtaking {
  struct Shared {
    float value;
  };
  float* to;

  void operator()(const Block& block, Shared& shared) const {
    issue_matrix_instruction();
    if (block.thread() == 0) *to = shared.value;
    issue_matrix_instruction();
    if (block.thread() == 64) shared.value = 1;
  }
};

struct Greedy {
  struct Shared {
    char bytes[(64 << 10) + 1];
  };
  void operator()(const Block&, Shared&) const {}
};

}  // namespace

MOE_EXPORT void plant(const char* name) { fault = name; }

MOE_EXPORT float hand_off(int writer, int reader) {
  float received = 0;
  Device(Launch{}).run(1, Handoff{&received, writer, reader});
  return received;
}

MOE_EXPORT float overtake() {
  float received = 0;
  Device(Launch{}).run(1, Overtaking{&received});
  return received;
}

MOE_EXPORT int64_t moe_select_topk(const SelectTopkArgs* args, const Launch* launch) {
  Device device(*launch);
  if (fault == "too much shared memory") device.run(1, Greedy{});
  if (fault == "too many threads") simt::launch(1, 513, 0, [] {});
  if (fault == "no blocks") device.run(0, Handoff{});
  if (fault == "too many blocks") device.run(int64_t{1} << 32, Handoff{});
  device.run(args->values.size[0], Reverse{args->values.as<float>(), args->out.as<float>()});
  return device.finish();
}

MOE_EXPORT const char* moe_last_error() { return last_error; }

}  // namespace moe::cuda_dialect
