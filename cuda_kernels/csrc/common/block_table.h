// A hash table of the allocated blocks of 8 x 8 x 8 voxels, into which kernels insert.
//
// A block's key packs its three coordinates, 21 bits each, x lowest. Its slot is its row in `keys` and in the
// voxels. The table has `size` buckets, a power of two, each with a key in `held` and a row of `entries`.
// Every frame has a number of its own, its stamp, which is above 0.
#pragma once
#include "portable.h"

constexpr int kBlockSide = 8, kBlockVoxels = kBlockSide * kBlockSide * kBlockSide;
constexpr int kKeyBits = 21, kKeyOffset = 1 << (kKeyBits - 1);
constexpr Index kNoKey = -1;
constexpr int kMaxProbes = 128;

// Both are -1 in an empty bucket.
enum EntryField { kEntrySlot, kEntryStamp, kEntryFields };
// kStalledAt is the stamp of the first frame that ran out of room, or 0. That frame and all after it fuse nothing,
// so the host can run ahead, and repeat them once it has made room. Frames take turns with the two kListed counts.
enum Counter { kBlockCount, kStalledAt, kListed };

// `block` holds whole numbers within kKeyOffset of 0.
SB_INLINE Index key_of(Vec3<float> block) {
  return Index(int(block.x) + kKeyOffset) | Index(int(block.y) + kKeyOffset) << kKeyBits |
         Index(int(block.z) + kKeyOffset) << 2 * kKeyBits;
}

SB_INLINE Vec3<float> first_voxel(Index key) {
  constexpr int kMask = (1 << kKeyBits) - 1;
  return Vec3<float>{float((int(key) & kMask) - kKeyOffset), float((int(key >> kKeyBits) & kMask) - kKeyOffset),
                     float(int(key >> 2 * kKeyBits) - kKeyOffset)} * float(kBlockSide);
}

SB_INLINE unsigned hash_of(Index key) {
  return unsigned((unsigned long long)(key ^ key >> 29) * 0x9E3779B97F4A7C15ull >> 32);
}

// These atomic operations return the previous value. On the CPU only one thread writes to the table.
#ifdef __CUDACC__
SB_INLINE Index fill_if_empty(Index* place, Index key) {
  const Index held = *(volatile Index*)place;
  return held != kNoKey ? held : Index(atomicCAS((unsigned long long*)place, kNoKey, key));
}
SB_INLINE int replace(int* place, int value) {
  return *(volatile int*)place == value ? value : atomicExch(place, value);
}
SB_INLINE int increment(int* counter) { return atomicAdd(counter, 1); }
#else
SB_INLINE Index fill_if_empty(Index* place, Index key) {
  if (*place != kNoKey) return *place;
  *place = key;
  return kNoKey;
}
SB_INLINE int replace(int* place, int value) {
  const int held = *place;
  *place = value;
  return held;
}
SB_INLINE int increment(int* counter) { return (*counter)++; }
#endif

struct BlockTable {
  Index* held;
  int* entries;
  Index* keys;
  int* listed;  // the slots of the blocks that the current frame touches
  int* counters;
  int size, capacity, stamp;

  // Returns a key's entry, and inserts the key if it is new. Returns null if the table is too full.
  SB_INLINE int* entry_of(Index key) const {
    const unsigned start = hash_of(key);
    for (int probe = 0; probe < kMaxProbes; ++probe) {
      const unsigned place = (start + probe) & (size - 1);
      const Index found = fill_if_empty(held + place, key);
      if (found == kNoKey || found == key) return entries + Index(place) * kEntryFields;
    }
    return nullptr;
  }

  // Inserts a block that already has a slot.
  SB_INLINE void index(int slot) const {
    int* entry = entry_of(keys[slot]);
    if (entry) entry[kEntrySlot] = slot;
    if (!entry) counters[kStalledAt] = stamp;
  }

  SB_INLINE bool stalled_earlier() const {
    const int stalled_at = counters[kStalledAt];
    return stalled_at != 0 && stalled_at != stamp;
  }

  SB_INLINE void clear_next_list() const { counters[kListed + (~stamp & 1)] = 0; }

  // Lists a block for this frame, and makes it if it is new. Only the thread that stamps it goes on to do so.
  SB_INLINE void touch(Index key) const {
    int* entry = entry_of(key);
    if (entry && replace(entry + kEntryStamp, stamp) == stamp) return;
    if (entry && entry[kEntrySlot] < 0) {
      const int slot = entry[kEntrySlot] = increment(counters + kBlockCount);
      if (slot < capacity) keys[slot] = key;
    }
    if (entry && entry[kEntrySlot] < capacity) {
      listed[increment(counters + kListed + (stamp & 1))] = entry[kEntrySlot];
    } else {
      counters[kStalledAt] = stamp;
    }
  }
};

SB_INLINE int listed_count(const int* counters, int stamp) {
  return counters[kStalledAt] ? 0 : counters[kListed + (stamp & 1)];
}

#define SB_TABLE_PARAMETERS \
  Index *held, int *entries, Index *keys, int *listed, int *counters, int size, int capacity, int stamp
#define SB_TABLE BlockTable{held, entries, keys, listed, counters, size, capacity, stamp}
