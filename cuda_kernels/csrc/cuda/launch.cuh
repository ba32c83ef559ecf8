// The launch shapes, which backends/cuda.py follows.
#pragma once
#include "../common/portable.h"

constexpr int kThreads = 256, kWarp = 32;
constexpr int kTile = 16;  // pixels; a block of threads draws one tile
constexpr unsigned kAllLanes = 0xFFFFFFFFu;

#define SB_KERNEL extern "C" __global__ void __launch_bounds__(kThreads)

SB_INLINE Index thread_number() { return Index(blockIdx.x) * kThreads + threadIdx.x; }

// The tile of a block, in a grid of (images or planes) x (tiles down) x (tiles across) laid out in a line.
struct Tile {
  int image, left, top;
  SB_INLINE Tile(int width, int height) {
    const int across = (width + kTile - 1) / kTile, down = (height + kTile - 1) / kTile, number = blockIdx.x;
    image = number / (across * down), left = number % across * kTile, top = number / across % down * kTile;
  }
};
