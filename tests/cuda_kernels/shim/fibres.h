// Fibres that hand control to each other. A fibre's function must never return.
#pragma once
#include <cstddef>

#if defined(__x86_64__) && defined(__linux__)

// swapcontext makes a system call at every switch, which is too slow for inputs of realistic size.
struct Fibre {
  void** stack_top;
};

// Saves the registers that a callee must keep on one stack, and restores them from the other.
extern "C" void switch_fibre(Fibre* from, Fibre* to);
asm(R"(
  .pushsection .text
  .globl switch_fibre
  .hidden switch_fibre
switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

// The stack's end must be aligned to 16 bytes.
inline void start_fibre(Fibre* fibre, char* stack, size_t bytes, void (*function)()) {
  void** entry = reinterpret_cast<void**>(stack + bytes) - 2;
  *entry = reinterpret_cast<void*>(function);
  fibre->stack_top = entry - 6;
}

#else

#include <ucontext.h>

using Fibre = ucontext_t;

inline void switch_fibre(Fibre* from, Fibre* to) { swapcontext(from, to); }

inline void start_fibre(Fibre* fibre, char* stack, size_t bytes, void (*function)()) {
  getcontext(fibre);
  fibre->uc_stack.ss_sp = stack;
  fibre->uc_stack.ss_size = bytes;
  makecontext(fibre, function, 0);
}

#endif
