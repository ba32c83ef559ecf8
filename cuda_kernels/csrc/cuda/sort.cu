// Merge sorts each tile's list by depth, with one block for each tile.
//
// A list of up to kChunk entries is read once, sorted in shared memory and written once, where a radix sort of
// all the lists together would pass over them six times. A longer one is sorted in chunks, which are then merged.
#include "tiles.cuh"

constexpr int kRun = 9;  // entries to a thread; an odd number spreads the runs over the banks
constexpr int kChunk = kThreads * kRun;
constexpr Entry kAfterAll = ~Entry(0);

// The entries of the merge of `a` and `b` that follow its first `skipped`.
SB_INLINE void merge_run(List a, List b, int skipped, Entry (&run)[kRun]) {
  int i = at_least(skipped - b.length, 0);
  for (int high = at_most(skipped, a.length); i < high;) {
    const int middle = (i + high) / 2;
    if (a.entries[middle] < b.entries[skipped - 1 - middle]) i = middle + 1; else high = middle;
  }
  int j = skipped - i;
  Entry of_a = i < a.length ? a.entries[i] : kAfterAll, of_b = j < b.length ? b.entries[j] : kAfterAll;
  SB_UNROLL for (int k = 0; k < kRun; ++k) {
    const bool from_a = of_a < of_b;
    run[k] = from_a ? of_a : of_b;
    i += from_a, j += !from_a;
    const bool more = from_a ? i < a.length : j < b.length;
    const Entry next = more ? *(from_a ? a.entries + i : b.entries + j) : kAfterAll;
    of_a = from_a ? next : of_a, of_b = from_a ? of_b : next;
  }
}

// The part of `list` that has up to `length` entries from `start`.
SB_INLINE List part_of(List list, int start, int length) {
  const int first = at_most(start, list.length);
  return {list.entries + first, at_most(length, list.length - first)};
}

SB_INLINE void sort_run(Entry (&run)[kRun]) {
  SB_UNROLL for (int round = 0; round < kRun; ++round) {
    SB_UNROLL for (int k = round % 2; k + 1 < kRun; k += 2) {
      const Entry a = run[k], b = run[k + 1];
      run[k] = a < b ? a : b, run[k + 1] = a < b ? b : a;
    }
  }
}

// Waits until `shared` is free, and then until it holds the runs of all the threads that have one.
SB_INLINE void share_runs(const Entry (&run)[kRun], bool has_run, Entry* shared) {
  __syncthreads();
  if (has_run) SB_UNROLL for (int k = 0; k < kRun; ++k) shared[threadIdx.x * kRun + k] = run[k];
  __syncthreads();
}

SB_INLINE void copy_list(List list, Entry* to) {
  for (int k = threadIdx.x; k < list.length; k += kThreads) to[k] = list.entries[k];
  __syncthreads();
}

SB_INLINE void sort_chunk(List chunk, Entry* to, Entry* shared) {
  const List held{shared, chunk.length};
  const int first = threadIdx.x * kRun;
  const bool has_run = first < chunk.length;
  Entry run[kRun];
  copy_list(chunk, shared);
  if (has_run) {
    SB_UNROLL for (int k = 0; k < kRun; ++k) run[k] = first + k < chunk.length ? shared[first + k] : kAfterAll;
    sort_run(run);
  }
  share_runs(run, has_run, shared);
  for (int runs = 1; runs * kRun < chunk.length; runs *= 2) {
    const int start = (threadIdx.x & -(2 * runs)) * kRun, sorted = runs * kRun;
    if (has_run) merge_run(part_of(held, start, sorted), part_of(held, start + sorted, sorted), first - start, run);
    share_runs(run, has_run, shared);
  }
  copy_list(held, to);
}

SB_INLINE void merge_lists(List a, List b, Entry* to, Entry* shared) {
  for (int start = 0, length = a.length + b.length; start < length; start += kChunk) {
    const int first = start + threadIdx.x * kRun;
    Entry run[kRun];
    if (first < length) merge_run(a, b, first, run);
    share_runs(run, first < length, shared);
    copy_list({shared, at_most(length - start, kChunk)}, to + start);
  }
}

// `spare` is as large as `entries`.
SB_KERNEL_FOR(5) sort_lists(const Index* ends, const int* lengths, Entry* entries, Entry* spare) {
  __shared__ Entry shared[kChunk];
  const List list = List::of(blockIdx.x, ends, lengths, entries);
  const Index offset = list.entries - entries;
  // Each round of merging swaps buffers. The chunks start in the one that makes the last round end in `entries`.
  bool in_spare = false;
  for (int sorted = kChunk; sorted < list.length; sorted *= 2) in_spare = !in_spare;
  for (int start = 0; start < list.length; start += kChunk) {
    sort_chunk(part_of(list, start, kChunk), (in_spare ? spare : entries) + offset + start, shared);
  }
  for (int sorted = kChunk; sorted < list.length; sorted *= 2, in_spare = !in_spare) {
    const List from{(in_spare ? spare : entries) + offset, list.length};
    for (int start = 0; start < list.length; start += 2 * sorted) {
      Entry* to = (in_spare ? entries : spare) + offset + start;
      merge_lists(part_of(from, start, sorted), part_of(from, start + sorted, sorted), to, shared);
    }
  }
}

// Merges each list that is not empty with the same tile's list in a static layer, which has `still_tiles` tiles.
// `touched` starts at zero, and gets the patches that the list's own entries touch.
SB_KERNEL_FOR(5) merge_backdrop(SB_LIST_PARAMETERS, int still_tiles, const Index* still_ends, const int* still_lengths,
                                const Entry* still_entries, int* merged_lengths, Entry* merged, int* touched) {
  __shared__ Entry shared[kChunk];
  const List moving = List::of(blockIdx.x, ends, lengths, entries);
  if (moving.length == 0) return;
  const List still = List::of(blockIdx.x % still_tiles, still_ends, still_lengths, still_entries);
  const int length = still.length + moving.length;
  merge_lists(still, moving, merged + (ends[blockIdx.x] - length), shared);
  int patches = 0;
  for (int k = threadIdx.x; k < moving.length; k += kThreads) patches |= int(moving.entries[k]) & ((1 << kPatchBits) - 1);
  SB_UNROLL for (int partner = kWarp / 2; partner > 0; partner /= 2) patches |= __shfl_xor_sync(kAllLanes, patches, partner);
  if (lane_number() == 0 && patches) atomicOr(touched + blockIdx.x, patches);
  if (threadIdx.x == 0) merged_lengths[blockIdx.x] = length;
}
