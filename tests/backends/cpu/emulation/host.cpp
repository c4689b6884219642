// Runs a build of the kernels for bridge.py, which describes the memory and the messages.
//
//   host LIBRARY MEMORY_DESCRIPTOR SLOTS SLOT_BYTES GUARD_BYTES

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

extern "C" void GOMP_parallel(void (*body)(void*), void* context, unsigned threads, unsigned flags);

namespace {

struct Request {
  char name[48];
  void *arguments, *launch;
};

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "host: %s\n", what);
  std::exit(1);
}

template <class Function>
Function* find(void* library, const char* name) {
  void* const symbol = dlsym(library, name);
  require(symbol, name);
  return reinterpret_cast<Function*>(symbol);
}

void reply(int64_t value) { require(write(STDOUT_FILENO, &value, sizeof value) == sizeof value, "cannot reply"); }

}  // namespace

int main(int, char** argv) {
  void* const library = dlopen(argv[1], RTLD_NOW);
  require(library, dlerror());
  find<void(decltype(&GOMP_parallel))>(library, "moe_use_thread_pool")(GOMP_parallel);

  const int64_t slots = std::atol(argv[3]), slot_bytes = std::atol(argv[4]), guard_bytes = std::atol(argv[5]);
  char* const memory =
      static_cast<char*>(mmap(nullptr, slots * slot_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, std::atoi(argv[2]), 0));
  require(memory != MAP_FAILED, "cannot map the memory");
  for (int64_t slot = 1; slot <= slots; slot++) {
    require(mprotect(memory + slot * slot_bytes - guard_bytes, guard_bytes, PROT_NONE) == 0, "cannot guard a slot");
  }
  reply(reinterpret_cast<int64_t>(memory));

  for (Request request; read(STDIN_FILENO, &request, sizeof request) == sizeof request;) {
    reply(find<int64_t(void*, void*)>(library, request.name)(request.arguments, request.launch));
  }
}
