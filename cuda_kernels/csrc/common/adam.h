// One Adam update. Python folds the bias corrections into `step_size` and `epsilon`.
#pragma once
#include "portable.h"

struct AdamStep {
  float *values, *first_moments, *second_moments;
  const float* gradients;
  float step_size, beta1, beta2, epsilon;

  template <class Rows, class T = typename Rows::Value>
  SB_INLINE void apply(const Rows& rows) const {
    const T gradient = rows.load(gradients);
    const T first = beta1 * rows.load(first_moments) + (1.0f - beta1) * gradient;
    const T second = beta2 * rows.load(second_moments) + (1.0f - beta2) * gradient * gradient;
    rows.store(first, first_moments);
    rows.store(second, second_moments);
    rows.store(rows.load(values) - step_size * first / (square_root(second) + epsilon), values);
  }
};

// `count` values, `width` to a Gaussian. A Gaussian whose weight is 0 was not seen, and is left alone.
#define SB_ADAM_PARAMETERS                                                                        \
  int count, int width, const float *weights, float *values, float *first_moments, float *second_moments, \
      const float *gradients, float step_size, float beta1, float beta2, float epsilon
#define SB_ADAM_STEP \
  AdamStep { values, first_moments, second_moments, gradients, step_size, beta1, beta2, epsilon }
