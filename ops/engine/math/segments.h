#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "engine/base/bytes.h"
#include "engine/base/parallel.h"
#include "engine/math/precision.h"

namespace mxrec {

// Weighted rows, anywhere in memory, in runs that are each to be added up: the bags of a pooled
// lookup, or each key's gradients. A sum is made in registers, from zero and in its terms' order.
class Segments {
 public:
  // Segment s has the terms from `starts[s]` to `starts[s + 1]`. The caller fills in the terms,
  // and may use `room` of them.
  Segments(std::vector<uint32_t> starts, size_t room, bool is_weighted, DType dtype, size_t dim);

  size_t size() const { return starts_.size() - 1; }
  size_t dim() const { return dim_; }
  size_t start(size_t segment) const { return starts_[segment]; }
  const float** rows() const { return rows_.as<const float*>(); }
  float* weights() const { return weights_.as<float>(); }  // Null for all ones.

  // Fills `out` [end - begin, dim]. It prefetches the terms of segments before `horizon`.
  void Sum(size_t begin, size_t end, size_t horizon, float* out) const {
    sum_(*this, begin, end, horizon, out);
  }

  // Fills `out` [size, dim].
  void SumAll(float* out) const {
    ForEachPiece(1, [&](size_t begin, size_t end) { Sum(begin, end, end, out + begin * dim_); });
  }

  // ParallelFor over the segments, in pieces of equal work. A segment costs `overhead` terms more
  // than it has.
  template <typename Body>
  void ForEachPiece(size_t overhead, const Body& body) const {
    const auto work_before = [&](const uint32_t& start) {
      return start + overhead * (&start - starts_.data());
    };
    const auto first_after = [&](size_t work) -> size_t {
      const auto is_before = [&](const uint32_t& start) { return work_before(start) < work; };
      return std::partition_point(starts_.begin(), starts_.end() - 1, is_before) - starts_.begin();
    };
    ParallelFor(work_before(starts_.back()), 4 * GrainOfRows(dim_), [&](size_t from, size_t to) {
      const size_t begin = first_after(from), end = first_after(to);
      if (begin < end) body(begin, end);
    });
  }

 private:
  std::vector<uint32_t> starts_;
  size_t dim_;
  Bytes rows_, weights_;
  void (*sum_)(const Segments&, size_t, size_t, size_t, float*);
};

}  // namespace mxrec
