#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/math/precision.h"

namespace mxrec {

class Segments;

// Graphs store these numbers.
enum class Algorithm {
  kSgd = 0,
  kAdagrad = 1,
  kAdam = 2,
  kFtrl = 3,
  kRowWiseAdagrad = 4,
  kRowWiseAdam = 5,
};

// An optimizer with its parameters for one step.
struct OptimizerSpec {
  Algorithm algorithm = Algorithm::kSgd;
  float learning_rate = 0;                  // For Adam, with the bias correction already in it.
  float weight_decay = 0;                   // SGD.
  float beta1 = 0, beta2 = 0, epsilon = 0;  // Adam. Row-wise Adagrad has an epsilon too.
  float power = -0.5f, l1 = 0, l2 = 0, shrinkage = 0;  // FTRL.
  float decay = 0;               // Decoupled: the weights lose this share before the formula.
  bool skip_non_finite = false;  // One such value in the gradient cancels the whole update.

  // `parameters` are the learning rate, those of the row in kFormulas, and then perhaps `decay`.
  // Throws if they are not.
  static OptimizerSpec From(int algorithm, const float* parameters, size_t n);
  size_t slots() const;
  // Whether one of its fields has one value for a row. The weights are field 0.
  bool IsRowWise(size_t field) const;
};

// Applies `gradients` [n, dim] to distinct `rows` of `fields`: the weights, then the spec's slots.
void ApplyUpdate(const OptimizerSpec& spec, const std::vector<std::byte*>& fields, size_t dim,
                 const Rounding& rounding, const int32_t* rows, const float* gradients, size_t n);
// The same, with a segment to add up for each row. Each sum is used while it is in the CPU's cache.
void ApplyUpdate(const OptimizerSpec& spec, const std::vector<std::byte*>& fields,
                 const Rounding& rounding, const int32_t* rows, const Segments& gradients);

}  // namespace mxrec
