// One Adam update. Python folds the bias corrections into each `step_size` and into `epsilon`.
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

#define SB_ADAM_ARRAY(name) \
  float *name, float *name##_first, float *name##_second, const float *d_##name, float name##_step

// A Gaussian whose weight is 0 was not seen, and is left alone.
#define SB_ADAM_PARAMETERS                                                                                  \
  int count, int rest_count, const float *weights, float beta1, float beta2, float epsilon,                 \
      SB_ADAM_ARRAY(means), SB_ADAM_ARRAY(log_scales), SB_ADAM_ARRAY(wxyz), SB_ADAM_ARRAY(opacity_logits), \
      SB_ADAM_ARRAY(sh_dc), SB_ADAM_ARRAY(sh_rest)

#define SB_ADAM_STEP(name) \
  AdamStep { name, name##_first, name##_second, d_##name, name##_step, beta1, beta2, epsilon }

// Calls update(step, values to a Gaussian) for each of the arrays.
#define SB_FOR_ADAM_ARRAYS(update)                                                                       \
  update(SB_ADAM_STEP(means), 3), update(SB_ADAM_STEP(log_scales), 3), update(SB_ADAM_STEP(wxyz), 4), \
      update(SB_ADAM_STEP(opacity_logits), 1), update(SB_ADAM_STEP(sh_dc), 3),                          \
      update(SB_ADAM_STEP(sh_rest), 3 * rest_count)
