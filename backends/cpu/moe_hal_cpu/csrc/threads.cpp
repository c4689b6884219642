#include "threads.h"

#include <cfenv>

namespace moe::cpu {
namespace {

// GOMP_parallel, which every OpenMP runtime exports. Calling torch's directly shares its pool under any compiler.
using ThreadPool = void (*)(void (*body)(void*), void* context, unsigned threads, unsigned flags);
ThreadPool thread_pool = nullptr;

struct Team {
  void (*body)(void*, int);
  void* context;
  std::fenv_t environment{};
  std::atomic<int> members{0};
};

// Flushing of subnormals is set thread by thread, and must not make a result depend on who computed it.
void join(void* context) {
  Team& team = *static_cast<Team*>(context);
  std::fenv_t own;
  std::fegetenv(&own);
  std::fesetenv(&team.environment);
  team.body(team.context, team.members++);
  std::fesetenv(&own);
}

}  // namespace

void run_team(int threads, void (*body)(void*, int), void* context) {
  if (threads == 1) return body(context, 0);
  Team team{body, context};
  std::fegetenv(&team.environment);
  thread_pool(join, &team, threads, 0);
}

MOE_EXPORT void moe_use_thread_pool(ThreadPool pool) { thread_pool = pool; }

}  // namespace moe::cpu
