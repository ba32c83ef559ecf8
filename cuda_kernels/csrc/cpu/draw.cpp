// The simulator's 8-bit images, with one task for each tile. They are rendered in full, or over a static layer.
//
// A static layer (backdrop) is the sorted lists, masks and image that `draw` left for the static Gaussians. A patch
// that no moving splat touches keeps its pixels. The others are blended anew, from both lists merged.
#include "blend.h"

namespace {

struct Pictures {
  Vec3<float> background;
  unsigned char* rgb;
  float* depth;
  int* ids;

  static SB_INLINE IntLanes to_byte(Lanes value) { return to_int(clamped_to(value, 0.0f, 1.0f) * 255.0f + 0.5f); }

  // Never inlined, so that all its callers round alike.
  __attribute__((noinline)) void write(const Tile& tile, uint64_t patches, const Pixels* pixels) const {
    const Index image = tile.view * tile.plane;
    tile.prefetch(rgb + 3 * image, 3), tile.prefetch(depth + image), tile.prefetch(ids + image);
    for_patches(patches, [&](unsigned patch) {
      for (int part = 0; part < kParts; ++part) {
        const Pixels& set = pixels[patch * kParts + part];
        const Vec3<Lanes> seen = set.over(background);
        const UnsignedLanes packed = UnsignedLanes(to_byte(seen.x) | to_byte(seen.y) << 8 | to_byte(seen.z) << 16);
        tile.for_rows_of(patch, part, [&](int lane, Index at, int count) __attribute__((always_inline)) {
          const unsigned a = packed[lane], b = packed[lane + 1], c = packed[lane + 2], d = packed[lane + 3];
          const unsigned words[] = {a | b << 24, b >> 8 | c << 16, c >> 16 | d << 8};
          unsigned char* to = rgb + 3 * (image + at);
          if (count < kPatch) return void(std::memcpy(to, words, 3 * count));
          SB_UNROLL for (int word = 0; word < 3; ++word) std::memcpy(to + 4 * word, words + word, 4);
        });
        tile.write(patch, part, set.solid_depth(), depth + image);
        tile.write(patch, part, set.solid_id(), ids + image);
      }
    });
  }

  // From a picture of one view.
  void copy(const Tile& tile, const unsigned char* from_rgb, const float* from_depth, const int* from_ids) const {
    for (int y = 0; y < tile.rows; ++y) {
      const Index from = tile.pixel(0, y), to = tile.view * tile.plane + from;
      std::copy_n(from_rgb + 3 * from, 3 * tile.columns, rgb + 3 * to);
      std::copy_n(from_depth + from, tile.columns, depth + to);
      std::copy_n(from_ids + from, tile.columns, ids + to);
    }
  }
};

uint64_t patches_under(const Tile& tile, const SplatSource& source, const Entry* entries, Index count) {
  uint64_t untouched = tile.patches();
  Batch batch;
  for (Index done = 0; done < count && untouched; done += batch.size) {
    batch.load(tile, source, entries + done, count - done, untouched);
    for (int k = 0; k < batch.size; ++k) untouched &= ~batch.mask(k);
  }
  return tile.patches() & ~untouched;
}

// Merges the still entries that show in `patches` with the moving ones, whose Gaussians are numbered after them.
// Returns how many there are. Neither loop branches on the data, which would be mispredicted half the time.
Index merge(const Entry* still, const uint64_t* still_masks, Index still_length, uint64_t patches, const Entry* moving,
            Index moving_length, int still_count, Entry* merged) {
  Entry *kept = merged + moving_length, *end = kept;
  for (Index k = 0; k < still_length; ++k) *end = still[k], end += (still_masks[k] & patches) != 0;
  const Entry* moving_end = moving + moving_length;
  Entry* to = merged;
  while (kept < end && moving < moving_end) {
    const Entry a = *kept, b = *moving + still_count;
    *to++ = std::min(a, b);
    kept += a < b, moving += b < a;
  }
  while (moving < moving_end) *to++ = *moving++ + still_count;
  return end - merged;
}

}  // namespace

void draw(SB_LIST_PARAMETERS, uint64_t* masks, SB_PICTURE_PARAMETERS) {
  const Layout layout = SB_LAYOUT;
  const Pictures pictures{{red, green, blue}, rgb, depth, ids};
  for_tiles_by_length(layout, tile_starts, [&](int number) {
    const Tile tile(layout, number);
    const Index start = tile_starts[number], length = tile_starts[number + 1] - start;
    Pixels pixels[kSets];
    sort_by_depth(entries + start, length);
    const SplatSource source{splats + layout.first_splat(tile.view) * kSplatFloats};
    blend_tile<false>(tile, source, entries + start, length, tile.patches(), masks + start, pixels);
    pictures.write(tile, tile.patches(), pixels);
  });
}

void redraw(SB_LIST_PARAMETERS, SB_PICTURE_PARAMETERS, int still_count, const float* still_splats,
            const Index* still_starts, const uint64_t* still_entries, const uint64_t* still_masks,
            const unsigned char* still_rgb, const float* still_depth, const int* still_ids) {
  const Layout layout = SB_LAYOUT;
  const Pictures pictures{{red, green, blue}, rgb, depth, ids};
  for_tiles_by_length(layout, tile_starts, [&](int number) {
    const Tile tile(layout, number);
    Entry* moving = entries + tile_starts[number];
    const Index moving_length = tile_starts[number + 1] - tile_starts[number];
    const float* moving_splats = splats + layout.first_splat(tile.view) * kSplatFloats;
    const uint64_t patches = patches_under(tile, {moving_splats}, moving, moving_length);
    if (patches != tile.patches()) pictures.copy(tile, still_rgb, still_depth, still_ids);
    if (!patches) return;

    const Index start = still_starts[number % layout.tiles],
                still_length = still_starts[number % layout.tiles + 1] - start;
    thread_local std::vector<uint64_t> room;  // for the merged entries, and then their masks
    room.resize(std::max<size_t>(room.size(), 2 * (still_length + moving_length)));
    sort_by_depth(moving, moving_length);
    const Index length = merge(still_entries + start, still_masks + start, still_length, patches, moving, moving_length,
                               still_count, room.data());
    Pixels pixels[kSets];
    const SplatSource source{still_splats, uint32_t(still_count), moving_splats};
    blend_tile<false>(tile, source, room.data(), length, patches, room.data() + length, pixels);
    pictures.write(tile, patches, pixels);
  });
}
