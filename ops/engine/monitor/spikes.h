#pragma once

#include <cstdint>

namespace mxrec {

// See SilentFaultHook in docs/monitoring.md.
struct SpikeRule {
  double decay;
  int64_t warmup_samples;
  double threshold;
  double jump_threshold;
  double outlier_ratio;
};

// Follows one series of non-negative samples.
class SpikeDetector {
 public:
  // Whether `sample` is an event.
  bool Observe(const SpikeRule& rule, double sample);

 private:
  double average() const { return weighted_sum_ / weight_; }

  double weighted_sum_ = 0;
  double weight_ = 0;  // 1 - decay^samples, which corrects the average's bias.
  double last_ = 0;
  int64_t samples_ = 0;
};

}  // namespace mxrec
