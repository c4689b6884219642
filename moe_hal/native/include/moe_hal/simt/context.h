// Switching between stacks. `ucontext` does it anywhere, but makes a system call each time, so x86-64 has its own.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && defined(__ELF__) && !defined(MOE_SIMT_UCONTEXT)

// Saves the registers that a callee must keep, exchanges stack pointers, and restores them.
extern "C" void simt_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .type simt_switch_stacks, @function
simt_switch_stacks:
  .irp saved, rbx, rbp, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbp, rbx
  pop %\saved
  .endr
  ret
  .popsection
)");

namespace simt {

class Context {
 public:
  void start(void (*entry)(), char* stack, size_t bytes) {
    constexpr int kSavedRegisters = 6;
    void** const top = reinterpret_cast<void**>(stack + bytes);
    top[-1] = nullptr;  // Where a call would have left its return address.
    top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 2 - kSavedRegisters;
  }
  void switch_to(Context& other) { simt_switch_stacks(&pointer_, other.pointer_); }

 private:
  void* pointer_;
};

}  // namespace simt

#else

#include <ucontext.h>

namespace simt {

class Context {
 public:
  void start(void (*entry)(), char* stack, size_t bytes) {
    getcontext(&state_);
    state_.uc_stack.ss_sp = stack;
    state_.uc_stack.ss_size = bytes;
    state_.uc_link = nullptr;
    makecontext(&state_, entry, 0);
  }
  void switch_to(Context& other) { swapcontext(&state_, &other.state_); }

 private:
  ucontext_t state_;
};

}  // namespace simt

#endif
