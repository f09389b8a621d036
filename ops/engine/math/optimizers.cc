#include "engine/math/optimizers.h"

#include <algorithm>
#include <cmath>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

struct Batch {
  float* planes[3];
  size_t dim;
  const int32_t* rows;
  const float* gradients;
  size_t n;
};

// Calls `step(gradient, index)`, where `index` is the element's place in each plane.
template <size_t kPlanes, typename Step>
MXREC_INLINE inline void ForEachElement(const Batch& batch, Step step) {
  const size_t dim = batch.dim, ahead = RowsAhead(kPlanes * dim);
  for (size_t i = 0; i < batch.n; ++i) {
    if (i + ahead < batch.n) {
      for (size_t p = 0; p < kPlanes; ++p) {
        PrefetchRow(batch.planes[p] + batch.rows[i + ahead] * dim, dim);
      }
    }
    const float* gradient = batch.gradients + i * dim;
    const size_t start = batch.rows[i] * dim;
    ForEachColumn(dim, [&](size_t c) MXREC_INLINE { step(gradient[c], start + c); });
  }
}

MXREC_VECTORIZED void Sgd(const UpdateRule rule, const Batch batch) {
  float* w = batch.planes[0];
  ForEachElement<1>(batch, [&](float g, size_t i) MXREC_INLINE {
    w[i] -= rule.learning_rate * (g + rule.weight_decay * w[i]);
  });
}

MXREC_VECTORIZED void Adagrad(const UpdateRule rule, const Batch batch) {
  float *w = batch.planes[0], *accumulator = batch.planes[1];
  ForEachElement<2>(batch, [&](float g, size_t i) MXREC_INLINE {
    const float sum = accumulator[i] + g * g;
    accumulator[i] = sum;
    w[i] -= rule.learning_rate * g / std::sqrt(sum);
  });
}

MXREC_VECTORIZED void Adam(const UpdateRule rule, const Batch batch) {
  float *w = batch.planes[0], *momentum = batch.planes[1], *velocity = batch.planes[2];
  ForEachElement<3>(batch, [&](float g, size_t i) MXREC_INLINE {
    const float m = rule.beta1 * momentum[i] + (1 - rule.beta1) * g;
    const float v = rule.beta2 * velocity[i] + (1 - rule.beta2) * (g * g);
    momentum[i] = m;
    velocity[i] = v;
    w[i] -= rule.learning_rate * m / (std::sqrt(v) + rule.epsilon);
  });
}

template <typename Power>
MXREC_INLINE inline void FtrlWith(const UpdateRule& rule, const Batch& batch, Power power) {
  float *w = batch.planes[0], *accumulator = batch.planes[1], *linear = batch.planes[2];
  ForEachElement<3>(batch, [&](float g, size_t i) MXREC_INLINE {
    const float weight = w[i], sum = accumulator[i] + g * g, root = power(sum);
    const float z = linear[i] + (g + 2 * rule.shrinkage * weight -
                                 (root - power(accumulator[i])) / rule.learning_rate * weight);
    const float solved =
        (std::copysign(rule.l1, z) - z) / (root / rule.learning_rate + 2 * rule.l2);
    accumulator[i] = sum;
    linear[i] = z;
    w[i] = std::fabs(z) <= rule.l1 ? 0.0f : solved;
  });
}

MXREC_VECTORIZED void Ftrl(const UpdateRule rule, const Batch batch) {
  if (rule.power == -0.5f) {
    FtrlWith(rule, batch, [](float x) MXREC_INLINE { return std::sqrt(x); });
  } else {
    FtrlWith(rule, batch, [&](float x) MXREC_INLINE { return std::pow(x, -rule.power); });
  }
}

MXREC_VECTORIZED uint32_t LargestMagnitudeBits(const float* values, size_t n) {
  uint32_t largest = 0;
  for (size_t i = 0; i < n; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof(bits));
    largest = std::max(largest, bits & 0x7fffffffU);
  }
  return largest;
}

}  // namespace

UpdateRule UpdateRule::From(int algorithm, const float* parameters, size_t n) {
  UpdateRule rule;
  const std::vector<float*> fields[] = {
      {&rule.learning_rate, &rule.weight_decay},
      {&rule.learning_rate},
      {&rule.learning_rate, &rule.beta1, &rule.beta2, &rule.epsilon},
      {&rule.learning_rate, &rule.power, &rule.l1, &rule.l2, &rule.shrinkage}};
  if (algorithm < 0 || algorithm > 3 || n != fields[algorithm].size()) {
    Fail(Code::kInvalidArgument, "No optimizer has the number ", algorithm, " and ", n,
         " parameters. The graph may come from a newer release of mx_rec.");
  }
  rule.algorithm = static_cast<Algorithm>(algorithm);
  for (size_t i = 0; i < n; ++i) *fields[algorithm][i] = parameters[i];
  if (rule.algorithm == Algorithm::kFtrl && !(rule.learning_rate > 0)) {
    Fail(Code::kInvalidArgument, "FTRL divides by its learning_rate, which is ", rule.learning_rate,
         " in this step. Keep it above zero.");
  }
  return rule;
}

size_t UpdateRule::slots() const {
  return algorithm == Algorithm::kSgd ? 0 : algorithm == Algorithm::kAdagrad ? 1 : 2;
}

void ApplyUpdate(const UpdateRule& rule, const std::vector<float*>& planes, size_t dim,
                 const int32_t* rows, const float* gradients, size_t n) {
  static constexpr void (*kKernels[])(UpdateRule, Batch) = {Sgd, Adagrad, Adam, Ftrl};
  ParallelFor(n, GrainOfRows(planes.size() * dim), [&](size_t begin, size_t end) {
    Batch batch{{}, dim, rows + begin, gradients + begin * dim, end - begin};
    std::copy_n(planes.begin(), 1 + rule.slots(), batch.planes);
    kKernels[static_cast<int>(rule.algorithm)](rule, batch);
  });
}

bool AllFinite(const float* values, size_t n) {
  return LargestMagnitudeBits(values, n) < 0x7f800000U;
}

}  // namespace mxrec
