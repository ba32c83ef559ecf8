// Runs a CUDA kernel on the host. Blocks run one after another, and a block's threads are fibres.
//
// A fibre runs until it meets a barrier, so a missing barrier gives a wrong result rather than a rare one.
// Blocks take their threads alternately first to last and last to first, to show faults in both directions.
#pragma once
#include <algorithm>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "fibres.h"

#define __global__
#define __shared__ static
#define __launch_bounds__(...)

struct Coordinate {
  unsigned x;
};
static Coordinate threadIdx, blockIdx;

namespace shim {

// Stacks that lay a power of two apart would compete for the same cache lines.
constexpr int kThreads = 256, kWarp = 32, kStackBytes = (1 << 17) + 320;
enum Status { kFinished, kDeadlock, kWrongArguments };

// Each member leaves a word, and all read them once the last has arrived. Two rounds can be under way at once.
template <int kMembers>
struct Meeting {
  unsigned words[2][kMembers];
  int arrived, round;
};

static Fibre scheduler, fibres[kThreads];
static bool finished[kThreads];
static long long events;
static Meeting<kThreads> block_meeting;
static Meeting<kWarp> warp_meetings[kThreads / kWarp];
static std::function<void()> body;

template <int kMembers>
const unsigned* meet(Meeting<kMembers>& meeting, unsigned word) {
  const int round = meeting.round;
  meeting.words[round % 2][threadIdx.x % kMembers] = word;
  ++events;
  if (++meeting.arrived == kMembers) meeting.arrived = 0, ++meeting.round;
  do switch_fibre(&fibres[threadIdx.x], &scheduler);
  while (meeting.round == round);
  return meeting.words[round % 2];
}

static void run_fibre() {
  body();
  finished[threadIdx.x] = true;
  ++events;
  switch_fibre(&fibres[threadIdx.x], &scheduler);
}

static Status run_block() {
  static std::vector<char> stacks(kThreads * kStackBytes);
  block_meeting = {};
  for (auto& meeting : warp_meetings) meeting = {};
  for (int thread = 0; thread < kThreads; ++thread) {
    start_fibre(&fibres[thread], &stacks[thread * kStackBytes], kStackBytes, run_fibre);
    finished[thread] = false;
  }
  for (int running = kThreads; running > 0;) {
    const long long at_start = events;
    // A warp runs as far as it can before the next one starts, so warps drift apart as they may on a GPU.
    for (int first = 0; first < kThreads; first += kWarp) {
      for (long long before = -1; before != events;) {
        before = events;
        for (int turn = first; turn < first + kWarp; ++turn) {
          threadIdx.x = blockIdx.x % 2 ? kThreads - 1 - turn : turn;
          if (finished[threadIdx.x]) continue;
          switch_fibre(&scheduler, &fibres[threadIdx.x]);
          running -= finished[threadIdx.x];
        }
      }
    }
    if (events == at_start) return kDeadlock;
  }
  return kFinished;
}

// Python sends a letter for the type of each argument, so a wrong type or count is caught. 0 is a null
// pointer, and a pointer to a struct is one to floats.
template <class T>
constexpr char letter() {
  if constexpr (!std::is_pointer_v<T>) {
    return std::is_same_v<T, float> ? 'F' : 'I';
  } else {
    using Value = std::remove_cv_t<std::remove_pointer_t<T>>;
    return std::is_same_v<Value, float> || std::is_class_v<Value> ? 'f' : sizeof(Value) == 8 ? 'l' : sizeof(Value) == 4 ? 'i' : 'B';
  }
}

template <class... Parameters, size_t... k>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<k...>) {
  kernel(*static_cast<Parameters*>(arguments[k])...);
}

template <class... Parameters>
int launch(void (*kernel)(Parameters...), int blocks, const char* letters, void** arguments) {
  const char expected[] = {letter<Parameters>()..., 0};
  const auto fits = [](char given, char wanted) { return given == wanted || (given == '0' && !std::strchr("FI", wanted)); };
  if (!std::equal(letters, letters + std::strlen(letters), expected, expected + sizeof...(Parameters), fits)) {
    return kWrongArguments;
  }
  body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
  for (blockIdx.x = 0; int(blockIdx.x) < blocks; ++blockIdx.x) {
    if (run_block() == kDeadlock) return kDeadlock;
  }
  return kFinished;
}

}  // namespace shim

inline int __syncthreads_count(bool vote) {
  const unsigned* votes = shim::meet(shim::block_meeting, vote);
  int count = 0;
  for (int thread = 0; thread < shim::kThreads; ++thread) count += votes[thread];
  return count;
}
inline void __syncthreads() { shim::meet(shim::block_meeting, 0); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const unsigned* votes = shim::meet(shim::warp_meetings[threadIdx.x / shim::kWarp], vote);
  unsigned bits = 0;
  for (int lane = 0; lane < shim::kWarp; ++lane) bits |= votes[lane] << lane;
  return bits;
}
inline bool __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  static_assert(sizeof(T) == sizeof(unsigned));
  unsigned word;
  std::memcpy(&word, &value, sizeof word);
  const unsigned* words = shim::meet(shim::warp_meetings[threadIdx.x / shim::kWarp], word);
  std::memcpy(&value, &words[lane & (shim::kWarp - 1)], sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int partner) { return __shfl_sync(lanes, value, threadIdx.x ^ partner); }
inline void __syncwarp() { __ballot_sync(0, false); }

inline unsigned __match_any_sync(unsigned, int value) {
  const unsigned* words = shim::meet(shim::warp_meetings[threadIdx.x / shim::kWarp], value);
  unsigned bits = 0;
  for (int lane = 0; lane < shim::kWarp; ++lane) bits |= unsigned(words[lane] == unsigned(value)) << lane;
  return bits;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
template <class T> T atomicAdd(T* sum, T term) { return std::exchange(*sum, *sum + term); }
template <class T> T atomicMax(T* most, T value) { return std::exchange(*most, std::max(*most, value)); }
template <class T> T atomicOr(T* bits, T more) { return std::exchange(*bits, *bits | more); }

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

#define EXPORT_KERNEL(kernel)                                                       \
  extern "C" int launch_##kernel(int blocks, const char* letters, void** arguments) { \
    return shim::launch(kernel, blocks, letters, arguments);                        \
  }
