#include "engine/math/optimizers.h"

#include <algorithm>
#include <cmath>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/vector.h"
#include "engine/table/record_layout.h"

namespace mxrec {
namespace {

struct Operands {
  float* fields[3];
  size_t dim;
  const int32_t* rows;
  const float* gradients;
  size_t n;
};

// Calls `step(gradient, index)`, where `index` is the element's offset in each field.
template <size_t kFields, typename Step>
MXREC_INLINE inline void ForEachElement(const Operands& operands, Step step) {
  static_assert(kFields * sizeof(float*) <= sizeof operands.fields, "Widen Operands::fields.");
  const size_t dim = operands.dim, ahead = RowsAhead(kFields * dim);
  for (size_t i = 0; i < operands.n; ++i) {
    if (i + ahead < operands.n) {
      for (size_t p = 0; p < kFields; ++p) {
        PrefetchRow(operands.fields[p] + operands.rows[i + ahead] * dim, dim);
      }
    }
    const float* gradient = operands.gradients + i * dim;
    const size_t start = operands.rows[i] * dim;
    ForEachColumn(dim, [&](size_t c) MXREC_INLINE { step(gradient[c], start + c); });
  }
}

MXREC_VECTORIZED void Sgd(const OptimizerSpec spec, const Operands operands) {
  float* w = operands.fields[0];
  ForEachElement<1>(operands, [&](float g, size_t i) MXREC_INLINE {
    w[i] -= spec.learning_rate * (g + spec.weight_decay * w[i]);
  });
}

MXREC_VECTORIZED void Adagrad(const OptimizerSpec spec, const Operands operands) {
  float *w = operands.fields[0], *accumulator = operands.fields[1];
  ForEachElement<2>(operands, [&](float g, size_t i) MXREC_INLINE {
    const float sum = accumulator[i] + g * g;
    accumulator[i] = sum;
    w[i] -= spec.learning_rate * g / std::sqrt(sum);
  });
}

MXREC_VECTORIZED void Adam(const OptimizerSpec spec, const Operands operands) {
  float *w = operands.fields[0], *momentum = operands.fields[1], *velocity = operands.fields[2];
  ForEachElement<3>(operands, [&](float g, size_t i) MXREC_INLINE {
    const float m = spec.beta1 * momentum[i] + (1 - spec.beta1) * g;
    const float v = spec.beta2 * velocity[i] + (1 - spec.beta2) * (g * g);
    momentum[i] = m;
    velocity[i] = v;
    w[i] -= spec.learning_rate * m / (std::sqrt(v) + spec.epsilon);
  });
}

template <typename Power>
MXREC_INLINE inline void FtrlWith(const OptimizerSpec& spec, const Operands& operands,
                                  Power power) {
  float *w = operands.fields[0], *accumulator = operands.fields[1], *linear = operands.fields[2];
  ForEachElement<3>(operands, [&](float g, size_t i) MXREC_INLINE {
    const float weight = w[i], sum = accumulator[i] + g * g, root = power(sum);
    const float z = linear[i] + (g + 2 * spec.shrinkage * weight -
                                 (root - power(accumulator[i])) / spec.learning_rate * weight);
    const float solved =
        (std::copysign(spec.l1, z) - z) / (root / spec.learning_rate + 2 * spec.l2);
    accumulator[i] = sum;
    linear[i] = z;
    w[i] = std::fabs(z) <= spec.l1 ? 0.0f : solved;
  });
}

MXREC_VECTORIZED void Ftrl(const OptimizerSpec spec, const Operands operands) {
  if (spec.power == -0.5f) {
    FtrlWith(spec, operands, [](float x) MXREC_INLINE { return std::sqrt(x); });
  } else {
    FtrlWith(spec, operands, [&](float x) MXREC_INLINE { return std::pow(x, -spec.power); });
  }
}

using Spec = OptimizerSpec;

// One row for each Algorithm, in the order of their numbers.
constexpr struct {
  void (*kernel)(Spec, Operands);
  size_t slots;
  float Spec::* parameters[4];  // Those after the learning rate.
} kFormulas[] = {{Sgd, 0, {&Spec::weight_decay}},
                 {Adagrad, 1, {}},
                 {Adam, 2, {&Spec::beta1, &Spec::beta2, &Spec::epsilon}},
                 {Ftrl, 2, {&Spec::power, &Spec::l1, &Spec::l2, &Spec::shrinkage}}};

}  // namespace

OptimizerSpec OptimizerSpec::From(int algorithm, const float* parameters, size_t n) {
  const auto is_used = [](float Spec::* member) { return member != nullptr; };
  const auto* own = size_t(algorithm) < std::size(kFormulas) ? &kFormulas[algorithm] : nullptr;
  if (!own || n - 1 != size_t(std::count_if(own->parameters, std::end(own->parameters), is_used))) {
    Fail(Code::kInvalidArgument, "No optimizer has the number ", algorithm, " and ", n,
         " parameters. The graph may come from a newer mx_rec than this build of its engine.");
  }
  OptimizerSpec spec{static_cast<Algorithm>(algorithm), parameters[0]};
  for (size_t i = 1; i < n; ++i) spec.*own->parameters[i - 1] = parameters[i];
  if (spec.algorithm == Algorithm::kFtrl && !(spec.learning_rate > 0)) {
    Fail(Code::kInvalidArgument, "FTRL divides by its learning_rate, which is ", spec.learning_rate,
         " in this step. Keep it above zero.");
  }
  return spec;
}

size_t OptimizerSpec::slots() const { return kFormulas[static_cast<int>(algorithm)].slots; }

void ApplyUpdate(const OptimizerSpec& spec, const std::vector<std::byte*>& fields, size_t dim,
                 const int32_t* rows, const float* gradients, size_t n) {
  ParallelFor(n, GrainOfRows(fields.size() * dim), [&](size_t begin, size_t end) {
    Operands operands{{}, dim, rows + begin, gradients + begin * dim, end - begin};
    std::transform(fields.begin(), fields.begin() + 1 + spec.slots(), operands.fields, AsFloats);
    kFormulas[static_cast<int>(spec.algorithm)].kernel(spec, operands);
  });
}

}  // namespace mxrec
