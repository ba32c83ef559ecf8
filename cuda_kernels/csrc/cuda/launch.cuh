// The launch shapes, which backends/cuda.py follows.
#pragma once
#include "../common/portable.h"

constexpr int kThreads = 256, kWarp = 32, kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

#define SB_KERNEL extern "C" __global__ void __launch_bounds__(kThreads)
// The same, with registers limited so that `blocks` blocks fit on a multiprocessor.
#define SB_KERNEL_FOR(blocks) extern "C" __global__ void __launch_bounds__(kThreads, blocks)

SB_INLINE Index thread_number() { return Index(blockIdx.x) * kThreads + threadIdx.x; }
SB_INLINE int lane_number() { return threadIdx.x % kWarp; }
SB_INLINE int warp_number() { return threadIdx.x / kWarp; }
SB_INLINE int pieces(int length, int piece) { return (length + piece - 1) / piece; }

// How many of the lanes in `lanes` come before this one.
SB_INLINE int rank_among(unsigned lanes) { return __popc(lanes & ((1u << lane_number()) - 1)); }

// The square of a block, in a grid of (images or planes) x (squares down) x (squares across) laid out in a line.
template <int kSide>
struct Square {
  int image, left, top;
  SB_INLINE Square(int width, int height) {
    const int across = pieces(width, kSide), down = pieces(height, kSide), number = blockIdx.x;
    image = number / (across * down), left = number % across * kSide, top = number / across % down * kSide;
  }
};
