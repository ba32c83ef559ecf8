// The moments of the splats (common/splat.h), from the gradients of the images.
//
// Two numbers, q and the weight, say all that a pixel knows about a splat. So a warp takes eight splats at a
// time. First each lane follows its pixel through them, and leaves those pairs in shared memory. Then each
// lane takes one splat and one row of the patch, and sums along the row in registers. That needs 12 shuffles
// and one atomic for eight splats, where summing 14 moments across the pixels' lanes needs more for one.
#include "patches.cuh"

constexpr int kRound = kWarp / kPatchHeight;  // splats

struct BackwardBatch : Batch {
  float2 centers[kWarp];                       // of the splats, from that of the patch
  float2 pairs[kRound][kWarp + kPatchHeight];  // padded, so that both steps are free of bank conflicts
};

struct ChannelGradients {
  float red, green, blue, depth;
};

struct PixelState {
  float transmittance;
  float behind;  // the gradients times the outputs, less the share of the splats passed so far
  float d_opacity;
  ChannelGradients d;

  // Returns q and the weight.
  SB_INLINE float2 pass(const LocalSplat splat, const Patch& patch) {
    const float alpha = splat.alpha_at(patch, transmittance), weight = alpha * transmittance;
    const float own = weight * (d_opacity + d.red * splat.red + d.green * splat.green + d.blue * splat.blue +
                                d.depth * splat.depth_at(patch));
    transmittance -= weight, behind -= own;
    // More alpha adds to the splat's own share and dims all that lies behind it.
    const float q = own - behind * alpha / (1.0f - alpha);
    return {alpha < kMaxAlpha ? q : 0.0f, weight};
  }
};

// `pairs` is the row's first; `center` is the splat's, from the middle of the row.
SB_INLINE void sum_along_row(const float2* pairs, const ChannelGradients (&d)[kPatchWidth], float2 center,
                             float (&m)[kSplatFloats]) {
  SB_UNROLL for (int column = 0; column < kPatchWidth; ++column) {
    const float2 pair = pairs[column * kPatchHeight];
    const float q = pair.x, weight = pair.y, x = column - 0.5f * (kPatchWidth - 1), wg = weight * d[column].depth;
    m[kQ] += q, m[kQU] += q * x, m[kQUU] += q * (x * x), m[kPull] += fabsf(q);
    m[kWRed] += weight * d[column].red, m[kWGreen] += weight * d[column].green, m[kWBlue] += weight * d[column].blue;
    m[kWeight] += weight, m[kWG] += wg, m[kWGU] += wg * x;
  }
  const float about_middle = m[kQU];
  m[kQU] -= center.x * m[kQ], m[kQUU] -= center.x * (about_middle + m[kQU]), m[kWGU] -= center.x * m[kWG];
  m[kQV] = -center.y * m[kQ], m[kQUV] = -center.y * m[kQU], m[kQVV] = -center.y * m[kQV], m[kWGV] = -center.y * m[kWG];
}

// Each lane hands one half of its kCount values to a partner, and adds the partner's share to the half it keeps.
template <int kCount>
SB_INLINE void trade_halves(float* values, int partner) {
  const bool upper = lane_number() & partner;
  SB_UNROLL for (int k = 0; k < kCount / 2; ++k) {
    const float low = values[k], high = values[k + kCount / 2];
    values[k] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, partner);
  }
}

SB_INLINE void add_four(float* sums, const float* terms) {
  if (terms[0] == 0.0f && terms[1] == 0.0f && terms[2] == 0.0f && terms[3] == 0.0f) return;
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(sums), float4{terms[0], terms[1], terms[2], terms[3]});
#else
  SB_UNROLL for (int k = 0; k < 4; ++k) atomicAdd(sums + k, terms[k]);
#endif
}

// `moments` starts at zero.
SB_KERNEL_FOR(3) blend_backward(SB_LIST_PARAMETERS, const Footprint* footprints, int count, int width, int height,
                                const float* color, const float* opacity, const float* blended_depth, const float* d_color,
                                const float* d_opacity, const float* d_blended_depth, float* moments) {
  __shared__ BackwardBatch batches[kWarps];
  BackwardBatch& batch = batches[warp_number()];
  const Patch patch(width, height);
  PixelState pixel{};
  if (patch.inside) {
    const Index gray = patch.gray, red = patch.red, green = red + patch.plane, blue = green + patch.plane;
    pixel = {1.0f, 0.0f, d_opacity[gray], {d_color[red], d_color[green], d_color[blue], d_blended_depth[gray]}};
    pixel.behind = color[red] * pixel.d.red + color[green] * pixel.d.green + color[blue] * pixel.d.blue +
                   opacity[gray] * pixel.d_opacity + blended_depth[gray] * pixel.d.depth;
  }
  const int lane = lane_number(), row = lane % kPatchHeight, own = lane / kPatchHeight;
  ChannelGradients along_row[kPatchWidth];
  SB_UNROLL for (int column = 0; column < kPatchWidth; ++column) {
    const auto of_column = [&](float value) { return __shfl_sync(kAllLanes, value, column * kPatchHeight + row); };
    along_row[column] = {of_column(pixel.d.red), of_column(pixel.d.green), of_column(pixel.d.blue), of_column(pixel.d.depth)};
  }

  const Index first_splat = Index(patch.view) * count;
  const auto fetch = [&](int number) {
    const Footprint footprint = footprints[first_splat + number];
    batch.centers[lane] = {footprint.u - patch.center_u, footprint.v - patch.center_v};
    return footprint;
  };
  for_batches(List::of(blockIdx.x, ends, lengths, entries), patch, pixel.transmittance, batch, fetch, [&](int size) {
    for (int first = 0; first < size; first += kRound) {
      float2 pairs[kRound];
      SB_UNROLL for (int k = 0; k < kRound; ++k) pairs[k] = pixel.pass(batch.splats[first + k], patch);
      __syncwarp();
      SB_UNROLL for (int k = 0; k < kRound; ++k) batch.pairs[k][lane] = pairs[k];
      __syncwarp();
      const int splat = at_most(first + own, size - 1);  // beyond the size, all the pairs are zero
      float m[kSplatFloats] = {};
      sum_along_row(batch.pairs[own] + row, along_row, {batch.centers[splat].x, batch.centers[splat].y - patch.y}, m);
      trade_halves<kSplatFloats>(m, 2);
      trade_halves<kSplatFloats / 2>(m, 1);
      add_four(moments + (first_splat + batch.numbers[splat]) * kSplatFloats + 4 * row, m);
    }
  });
}
