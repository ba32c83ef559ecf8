// Independent multiply-adds on the widest vectors, and nothing else. A library's matrix product can fall short
// of this by more than half. Returns how many it did.
#include "../cuda_kernels/csrc/cpu/lanes.h"

constexpr int kChains = 12, kRounds = 20'000'000;

extern "C" double multiply_adds(float* sink) {
  const Lanes gain = Lanes{} + *sink;
  Lanes sums[kChains];
  for (int k = 0; k < kChains; ++k) sums[k] = gain + float(k);
  for (int round = 0; round < kRounds; ++round) {
    SB_UNROLL for (int k = 0; k < kChains; ++k) sums[k] = sums[k] * gain + gain;
  }
  for (int k = 0; k < kChains; ++k) store_lanes(sums[k], sink + k * kLanes);
  return double(kRounds) * kChains * kLanes;
}
