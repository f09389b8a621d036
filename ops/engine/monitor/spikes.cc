#include "engine/monitor/spikes.h"

#include <cmath>

namespace mxrec {

bool SpikeDetector::Observe(const SpikeRule& rule, double sample) {
  if (!std::isfinite(sample)) return true;
  if (sample == 0) return false;
  const double jump = std::abs(sample - last_);
  last_ = sample;
  // Until then no sample is an outlier, or one tiny first gradient would hold the average down.
  const bool is_warm = samples_ >= rule.warmup_samples;
  if (is_warm && sample > rule.threshold * average() && jump > rule.jump_threshold * average()) {
    return true;
  }
  if (is_warm && sample > rule.outlier_ratio * average()) return false;
  weighted_sum_ = rule.decay * weighted_sum_ + (1 - rule.decay) * sample;
  weight_ = rule.decay * weight_ + (1 - rule.decay);
  ++samples_;
  return false;
}

}  // namespace mxrec
