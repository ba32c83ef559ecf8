#include "lists.h"

#include <numeric>

namespace {

constexpr Index kLeastForRadixSort = 48;

// Sorts by the lowest kPasses * digit_bits bits of depth - nearest, from one buffer into the other and back.
template <int kPasses>
void radix_sort(Entry* entries, Index count, uint32_t nearest, int digit_bits) {
  thread_local std::vector<Entry> spare;
  thread_local std::vector<uint32_t> all_places;
  spare.resize(std::max<size_t>(spare.size(), count));
  const uint32_t digits = 1 << digit_bits;
  all_places.assign(kPasses * digits, 0);
  uint32_t* places = all_places.data();
  const auto digit = [=](Entry entry, int pass) {
    return (uint32_t(entry >> 32) - nearest) >> pass * digit_bits & (digits - 1);
  };
  for (Index k = 0; k < count; ++k) {
    SB_UNROLL for (int pass = 0; pass < kPasses; ++pass) ++places[pass * digits + digit(entries[k], pass)];
  }
  Entry *from = entries, *to = spare.data();
  SB_UNROLL for (int pass = 0; pass < kPasses; ++pass, places += digits) {
    for (uint32_t value = 0, total = 0; value < digits; ++value) total += std::exchange(places[value], total);
    for (Index k = 0; k < count; ++k) to[places[digit(from[k], pass)]++] = from[k];
    std::swap(from, to);
  }
  if (from != entries) std::copy_n(from, count, entries);
}

}  // namespace

void place_lists(const Layout& layout, Index* cells, Index* tile_starts) {
  const int tiles = layout.tiles;
  std::vector<Index> next(tiles);
  tile_starts[0] = 0;
  for (int view = 0; view < layout.views; ++view, tile_starts += tiles) {
    std::fill_n(tile_starts + 1, tiles, 0);
    for (int run = 0; run < layout.runs; ++run) {
      const Index* counts = cells + layout.first_cell(view, run);
      for (int tile = 0; tile < tiles; ++tile) tile_starts[tile + 1] += counts[tile];
    }
    std::partial_sum(tile_starts, tile_starts + tiles + 1, tile_starts);
    std::copy_n(tile_starts, tiles, next.begin());
    for (int run = 0; run < layout.runs; ++run) {
      Index* counts = cells + layout.first_cell(view, run);
      for (int tile = 0; tile < tiles; ++tile) next[tile] += std::exchange(counts[tile], next[tile]);
    }
  }
}

void write_entries(SB_LAYOUT_PARAMETERS, const int* spans, const Index* cells, uint64_t* entries) {
  const Layout layout = SB_LAYOUT;
  parallel_for(view_count * layout.runs, [&](int task) {
    const int view = task / layout.runs, run = task % layout.runs;
    const Index* starts = cells + layout.first_cell(view, run);
    std::vector<Index> next(starts, starts + layout.tiles);
    layout.for_groups(run, [&](Index first, int) {
      const Spans& group = reinterpret_cast<const Spans*>(spans)[(layout.first_splat(view) + first) / kLanes];
      group.for_tiles(layout.across, [&](int tile, unsigned lanes) {
        Entry* to = entries + next[tile];
        for (; lanes; lanes &= lanes - 1) {
          const int lane = __builtin_ctz(lanes);
          *to++ = Entry(group.depth[lane]) << 32 | Entry(first + lane);
        }
        next[tile] = to - entries;
      });
    });
  });
}

void sort_by_depth(Entry* entries, Index count) {
  if (count < kLeastForRadixSort) return std::sort(entries, entries + count);
  uint32_t nearest = UINT32_MAX, farthest = 0;
  for (Index k = 0; k < count; ++k) {
    const uint32_t depth = uint32_t(entries[k] >> 32);
    nearest = std::min(nearest, depth), farthest = std::max(farthest, depth);
  }
  // Depths in a tile are close, so few of their bits differ. Wider digits pay off for a longer list.
  const int bits = 32 - __builtin_clz((farthest - nearest) | 1), widest_digit = count < 512    ? 8
                                                                                : count < 2048 ? 10
                                                                                               : 11;
  if (bits <= 2 * widest_digit) return radix_sort<2>(entries, count, nearest, pieces(bits, 2));
  if (bits <= 3 * widest_digit) return radix_sort<3>(entries, count, nearest, pieces(bits, 3));
  radix_sort<4>(entries, count, nearest, pieces(bits, 4));
}

void for_tiles_by_length(const Layout& layout, const Index* tile_starts, const std::function<void(int)>& work) {
  std::vector<int> order(layout.views * layout.tiles);
  std::iota(order.begin(), order.end(), 0);
  const auto length = [=](int tile) { return tile_starts[tile + 1] - tile_starts[tile]; };
  // A view at a time, so that its splats stay in the cache.
  for (auto first = order.begin(); first != order.end(); first += layout.tiles) {
    std::sort(first, first + layout.tiles, [&](int a, int b) { return length(a) > length(b); });
  }
  parallel_for(int(order.size()), [&](int task) { work(order[task]); });
}
