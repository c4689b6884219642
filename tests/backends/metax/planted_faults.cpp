// A backend whose one kernel reverses each row, or commits the fault that `plant` names. It reports through the same
// `Device` and binding as the real kernels.

#include <string>

#include "device.h"

namespace moe::metax {
namespace {

std::string fault;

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

}  // namespace moe::metax
