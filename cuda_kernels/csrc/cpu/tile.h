// A tile's pixels, which stay in the first-level cache while its splats pass over them.
//
// A tile is 8 x 8 patches, a patch 4 x 4 pixels, and a patch's 16 pixels are kParts sets of lanes, row by row.
// A mask has a bit for each patch.
#pragma once
#include "lists.h"

constexpr int kPatch = 4, kPatchesAcross = kTile / kPatch, kPatches = kPatchesAcross * kPatchesAcross;
constexpr int kParts = kPatch * kPatch / kLanes, kSets = kPatches * kParts;

template <class Visit>
SB_INLINE void for_patches(uint64_t mask, const Visit& visit) {
  for (; mask; mask &= mask - 1) visit(unsigned(__builtin_ctzll(mask)));
}

// Where the pixels of each set are, counted from the tile's corner.
class PixelPlaces {
 public:
  PixelPlaces() {
    for (int k = 0; k < kPatchesAcross; ++k) u_[k] = to_float(k * kPatch + lane_numbers() % kPatch);
    for (int k = 0; k < kPatchesAcross * kParts; ++k) v_[k] = to_float((k * kLanes + lane_numbers()) / kPatch);
  }
  SB_INLINE Lanes u(unsigned patch) const { return u_[patch % kPatchesAcross]; }
  SB_INLINE Lanes v(unsigned patch, int part) const { return v_[patch / kPatchesAcross * kParts + part]; }

 private:
  Lanes u_[kPatchesAcross], v_[kPatchesAcross * kParts];
};

struct Tile {
  int view, left, top, columns, rows;  // the last two are smaller at the image's edge
  int width;
  Index plane;  // the pixels of one image

  Tile(const Layout& layout, int number)
      : view(number / layout.tiles),
        left(number % layout.across * kTile),
        top(number % layout.tiles / layout.across * kTile),
        columns(std::min(kTile, layout.width - left)),
        rows(std::min(kTile, layout.height - top)),
        width(layout.width),
        plane(Index(layout.width) * layout.height) {}

  // The mask of the patches that are in the image.
  uint64_t patches() const {
    uint64_t mask = 0;
    for (int y = 0; y < rows; y += kPatch) mask = mask << kPatchesAcross | ((1u << pieces(columns, kPatch)) - 1);
    return mask;
  }

  SB_INLINE Index pixel(int x, int y) const { return Index(top + y) * width + left + x; }

  // A tile's rows are too far apart for the hardware prefetcher. `image` has `channels` values to a pixel.
  template <class Value>
  SB_INLINE void prefetch(const Value* image, int channels = 1) const {
    constexpr int kCacheLine = 64;
    for (int y = 0; y < rows; ++y) {
      for (int k = 0; k < columns * channels; k += kCacheLine / sizeof(Value)) {
        __builtin_prefetch(image + pixel(0, y) * channels + k, 0, 2);
      }
    }
  }

  // Calls visit(first lane, place in the image, how many pixels) for each row of a set that is in the image.
  template <class Visit>
  SB_INLINE void for_rows_of(unsigned patch, int part, const Visit& visit) const {
    constexpr int kRows = kLanes / kPatch;
    const int x = patch % kPatchesAcross * kPatch, y = patch / kPatchesAcross * kPatch + part * kRows;
    if (x + kPatch <= columns && y + kRows <= rows) {
      SB_UNROLL for (int row = 0; row < kRows; ++row) visit(row * kPatch, pixel(x, y + row), kPatch);
    } else {
      for (int row = 0; row < std::min(kRows, rows - y); ++row) {
        visit(row * kPatch, pixel(x, y + row), std::min(kPatch, columns - x));
      }
    }
  }

  // Copies a set of lanes into one image of 32-bit values.
  template <class Set, class Value>
  SB_INLINE void write(unsigned patch, int part, const Set& values, Value* image) const {
    for_rows_of(patch, part, [&](int lane, Index at, int count) __attribute__((always_inline)) {
      std::memcpy(image + at, reinterpret_cast<const Value*>(&values) + lane, count * sizeof(Value));
    });
  }
};
