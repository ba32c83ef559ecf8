// Forward blending for training, with one task for each tile. Color is (views, 3, height, width).
#include "blend.h"

void blend(SB_LIST_PARAMETERS, uint64_t* masks, float red, float green, float blue, float* color, float* opacity,
           float* blended_depth, float* depth, int* ids) {
  const Layout layout = SB_LAYOUT;
  for_tiles_by_length(layout, tile_starts, [&](int number) {
    const Tile tile(layout, number);
    const Index start = tile_starts[number], length = tile_starts[number + 1] - start, image = tile.view * tile.plane;
    Pixels pixels[kSets];
    for (int channel = 0; channel < 3; ++channel) tile.prefetch(color + 3 * image + channel * tile.plane);
    tile.prefetch(opacity + image), tile.prefetch(blended_depth + image);
    tile.prefetch(depth + image), tile.prefetch(ids + image);
    sort_by_depth(entries + start, length);
    const SplatSource source{splats + layout.first_splat(tile.view) * kSplatFloats};
    blend_tile<true>(tile, source, entries + start, length, tile.patches(), masks + start, pixels);
    for_patches(tile.patches(), [&](unsigned patch) {
      for (int part = 0; part < kParts; ++part) {
        const Pixels& set = pixels[patch * kParts + part];
        const Vec3<Lanes> seen = set.over({red, green, blue});
        tile.write(patch, part, seen.x, color + 3 * image);
        tile.write(patch, part, seen.y, color + 3 * image + tile.plane);
        tile.write(patch, part, seen.z, color + 3 * image + 2 * tile.plane);
        tile.write(patch, part, 1.0f - set.transmittance, opacity + image);
        tile.write(patch, part, set.blended_depth, blended_depth + image);
        tile.write(patch, part, set.solid_depth(), depth + image);
        tile.write(patch, part, set.solid_id(), ids + image);
      }
    });
  });
}
