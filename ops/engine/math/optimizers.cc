#include "engine/math/optimizers.h"

#include <algorithm>
#include <cmath>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/segments.h"
#include "engine/math/simd.h"
#include "engine/table/config.h"

namespace mxrec {
namespace {

using Spec = OptimizerSpec;

constexpr size_t kSummedFloats = 256;

// One key's weights, slots and gradient.
struct Row {
  float* w;
  float* slots[2];
  const float* g;
  size_t dim;
};

// Sixteen sums, of every sixteenth column each, so the order is the same for any instruction set.
MXREC_INLINE inline float MeanSquare(const float* g, size_t dim) {
  using Quad = simd::Vectors<4>::Floats;
  Quad sums[4] = {};
  const auto add = [&](Quad& sum, size_t column) MXREC_INLINE {
    Quad values;
    std::memcpy(&values, g + column, sizeof values);
    sum += values * values;
  };
  size_t c = 0;
  for (; c + 16 <= dim; c += 16) {
    for (size_t i = 0; i < 4; ++i) add(sums[i], c + 4 * i);
  }
  Quad sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; c + 4 <= dim; c += 4) add(sum, c);
  float total = (sum[0] + sum[2]) + (sum[1] + sum[3]);
  for (; c < dim; ++c) total += g[c] * g[c];
  return total / static_cast<float>(dim);
}

// A formula has kSlots slots, of which the last may be row-wise.

struct Sgd {
  static constexpr size_t kSlots = 0;
  static constexpr bool kIsRowWise = false;
  MXREC_INLINE static void Apply(const Spec& spec, const Row row) {
    ForEachColumn(row.dim, [&](size_t c) MXREC_INLINE {
      row.w[c] -= spec.learning_rate * (row.g[c] + spec.weight_decay * row.w[c]);
    });
  }
};

struct Adagrad {
  static constexpr size_t kSlots = 1;
  static constexpr bool kIsRowWise = false;
  MXREC_INLINE static void Apply(const Spec& spec, const Row row) {
    float* const accumulator = row.slots[0];
    ForEachColumn(row.dim, [&](size_t c) MXREC_INLINE {
      const float g = row.g[c], sum = accumulator[c] + g * g;
      accumulator[c] = sum;
      row.w[c] -= spec.learning_rate * g / std::sqrt(sum);
    });
  }
};

struct Adam {
  static constexpr size_t kSlots = 2;
  static constexpr bool kIsRowWise = false;
  MXREC_INLINE static void Apply(const Spec& spec, const Row row) {
    float *const momentum = row.slots[0], *const velocity = row.slots[1];
    ForEachColumn(row.dim, [&](size_t c) MXREC_INLINE {
      const float g = row.g[c];
      const float m = spec.beta1 * momentum[c] + (1 - spec.beta1) * g;
      const float v = spec.beta2 * velocity[c] + (1 - spec.beta2) * (g * g);
      momentum[c] = m;
      velocity[c] = v;
      row.w[c] -= spec.learning_rate * m / (std::sqrt(v) + spec.epsilon);
    });
  }
};

struct Ftrl {
  static constexpr size_t kSlots = 2;
  static constexpr bool kIsRowWise = false;
  template <typename Power>
  MXREC_INLINE static void With(const Spec& spec, const Row row, Power power) {
    float *const accumulator = row.slots[0], *const linear = row.slots[1];
    ForEachColumn(row.dim, [&](size_t c) MXREC_INLINE {
      const float g = row.g[c], weight = row.w[c], sum = accumulator[c] + g * g, root = power(sum);
      const float z = linear[c] + (g + 2 * spec.shrinkage * weight -
                                   (root - power(accumulator[c])) / spec.learning_rate * weight);
      const float solved =
          (std::copysign(spec.l1, z) - z) / (root / spec.learning_rate + 2 * spec.l2);
      accumulator[c] = sum;
      linear[c] = z;
      row.w[c] = std::fabs(z) <= spec.l1 ? 0.0f : solved;
    });
  }
  MXREC_INLINE static void Apply(const Spec& spec, const Row row) {
    if (spec.power == -0.5f) {
      With(spec, row, [](float x) MXREC_INLINE { return std::sqrt(x); });
    } else {
      With(spec, row, [&](float x) MXREC_INLINE { return std::pow(x, -spec.power); });
    }
  }
};

struct RowWiseAdagrad {
  static constexpr size_t kSlots = 1;
  static constexpr bool kIsRowWise = true;
  MXREC_INLINE static void Apply(const Spec& spec, const Row row) {
    const float sum = *row.slots[0] += MeanSquare(row.g, row.dim);
    const float rate = spec.learning_rate / (std::sqrt(sum) + spec.epsilon);
    ForEachColumn(row.dim, [&](size_t c) MXREC_INLINE { row.w[c] -= rate * row.g[c]; });
  }
};

struct RowWiseAdam {
  static constexpr size_t kSlots = 2;
  static constexpr bool kIsRowWise = true;
  MXREC_INLINE static void Apply(const Spec& spec, const Row row) {
    float *const momentum = row.slots[0], &v = *row.slots[1];
    v = spec.beta2 * v + (1 - spec.beta2) * MeanSquare(row.g, row.dim);
    const float rate = spec.learning_rate / (std::sqrt(v) + spec.epsilon);
    ForEachColumn(row.dim, [&](size_t c) MXREC_INLINE {
      const float m = spec.beta1 * momentum[c] + (1 - spec.beta1) * row.g[c];
      momentum[c] = m;
      row.w[c] -= rate * m;
    });
  }
};

struct Operands {
  float* fields[3];
  size_t dim;
  Rounding rounding;
  const int32_t* rows;
  const float* gradients;  // If null, they are the sums of `segments`.
  const Segments* segments;
  size_t begin, end;
};

template <typename Formula>
struct UpdateRows {
  template <typename Set>
  MXREC_INLINE static void Run(const Spec spec, const Operands of) {
    constexpr size_t kFields = 1 + Formula::kSlots;
    const size_t dim = of.dim;
    const bool is_narrow = of.rounding.dtype != DType::kFloat32;
    const RowCodec codec = is_narrow ? RowCodec::Of(of.rounding.dtype) : RowCodec();
    size_t words[kFields], record_words = is_narrow ? kLineFloats : 0;
    for (size_t f = 0; f < kFields; ++f) {
      words[f] = f == 0 ? RowWords(of.rounding.dtype, dim)
                        : (Formula::kIsRowWise && f + 1 == kFields ? 1 : dim);
      record_words += std::max(words[f], kLineFloats);
    }
    const auto prefetch_starts = [&](size_t j) MXREC_INLINE {
      const size_t row = of.rows[of.begin + j];
      for (size_t f = 0; f < kFields; ++f) __builtin_prefetch(of.fields[f] + row * words[f]);
      if (is_narrow) __builtin_prefetch(of.rounding.complemented_keys + row);
    };
    const size_t ahead = RowsAhead(record_words);
    // So few sums at a time that memory never runs out of rows to prefetch.
    const size_t block = std::max<size_t>(1, kSummedFloats / dim);
    alignas(kLineBytes) float widened[kMaxDim], sums[kMaxDim];
    const float* gradient = of.segments != nullptr ? sums : of.gradients + of.begin * dim;
    for (size_t i = of.begin, summed = of.begin; i < of.end; ++i, gradient += dim) {
      if (i == summed && of.segments != nullptr) {
        summed = std::min(of.end, i + block);
        of.segments->Sum(i, summed, of.end, sums);
        gradient = sums;
      }
      InBursts<kBurst / 2>(i - of.begin, of.end - of.begin, prefetch_starts);
      for (size_t f = 0; f < kFields && i + ahead < of.end; ++f) {
        PrefetchRest(of.fields[f] + of.rows[i + ahead] * words[f], words[f]);
      }
      float* const stored = of.fields[0] + of.rows[i] * words[0];
      Row row{is_narrow ? widened : stored, {}, gradient, dim};
      for (size_t f = 1; f < kFields; ++f) row.slots[f - 1] = of.fields[f] + of.rows[i] * words[f];
      if (is_narrow) codec.widen(AsBytes(stored), dim, widened);
      if (spec.decay != 0) {
        ForEachColumn(dim, [&](size_t c) MXREC_INLINE { row.w[c] -= row.w[c] * spec.decay; });
      }
      Formula::Apply(spec, row);
      if (is_narrow) codec.round(widened, dim, of.rounding.NoiseOfRow(of.rows[i]), AsBytes(stored));
    }
  }
};

struct Entry {
  auto (*compiled)() -> void (*)(Spec, Operands);
  size_t slots;
  bool is_row_wise;
  float Spec::* parameters[4];  // Those after the learning rate.
};

template <typename Formula, typename... Members>
constexpr Entry EntryOf(Members... parameters) {
  return {[] { return simd::Compiled<UpdateRows<Formula>>(); },
          Formula::kSlots,
          Formula::kIsRowWise,
          {parameters...}};
}

// One row for each Algorithm, in the order of their numbers.
constexpr Entry kFormulas[] = {
    EntryOf<Sgd>(&Spec::weight_decay),
    EntryOf<Adagrad>(),
    EntryOf<Adam>(&Spec::beta1, &Spec::beta2, &Spec::epsilon),
    EntryOf<Ftrl>(&Spec::power, &Spec::l1, &Spec::l2, &Spec::shrinkage),
    EntryOf<RowWiseAdagrad>(&Spec::epsilon),
    EntryOf<RowWiseAdam>(&Spec::beta1, &Spec::beta2, &Spec::epsilon),
};

const Entry& EntryFor(const Spec& spec) { return kFormulas[static_cast<int>(spec.algorithm)]; }

void ApplyToPiece(const Spec& spec, const std::vector<std::byte*>& fields, Operands operands) {
  std::transform(fields.begin(), fields.begin() + 1 + spec.slots(), operands.fields, AsFloats);
  EntryFor(spec).compiled()(spec, operands);
}

}  // namespace

OptimizerSpec OptimizerSpec::From(int algorithm, const float* parameters, size_t n) {
  const auto is_used = [](float Spec::* member) { return member != nullptr; };
  const auto* own = size_t(algorithm) < std::size(kFormulas) ? &kFormulas[algorithm] : nullptr;
  const size_t needed =
      own ? 1 + std::count_if(own->parameters, std::end(own->parameters), is_used) : 0;
  if (!own || (n != needed && n != needed + 1)) {
    Fail(Code::kInvalidArgument, "No optimizer has the number ", algorithm, " and ", n,
         " parameters. The graph may come from a newer mx_rec than this build of its engine.");
  }
  OptimizerSpec spec{static_cast<Algorithm>(algorithm), parameters[0]};
  for (size_t i = 1; i < needed; ++i) spec.*own->parameters[i - 1] = parameters[i];
  if (n > needed) spec.decay = parameters[needed];
  if (spec.algorithm == Algorithm::kFtrl && !(spec.learning_rate > 0)) {
    Fail(Code::kInvalidArgument, "FTRL divides by its learning_rate, which is ", spec.learning_rate,
         " in this step. Keep it above zero.");
  }
  return spec;
}

size_t OptimizerSpec::slots() const { return EntryFor(*this).slots; }

bool OptimizerSpec::IsRowWise(size_t field) const {
  return EntryFor(*this).is_row_wise && field == slots();
}

void ApplyUpdate(const OptimizerSpec& spec, const std::vector<std::byte*>& fields, size_t dim,
                 const Rounding& rounding, const int32_t* rows, const float* gradients, size_t n) {
  ParallelFor(n, GrainOfRows(fields.size() * dim), [&](size_t begin, size_t end) {
    ApplyToPiece(spec, fields, {{}, dim, rounding, rows, gradients, nullptr, begin, end});
  });
}

void ApplyUpdate(const OptimizerSpec& spec, const std::vector<std::byte*>& fields,
                 const Rounding& rounding, const int32_t* rows, const Segments& gradients) {
  gradients.ForEachPiece(2 * fields.size(), [&](size_t begin, size_t end) {
    ApplyToPiece(spec, fields,
                 {{}, gradients.dim(), rounding, rows, nullptr, &gradients, begin, end});
  });
}

}  // namespace mxrec
