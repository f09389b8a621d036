#pragma once

#include <cstdint>

#include "engine/table/config.h"
#include "engine/table/rows.h"

namespace mxrec {

// A table's access threshold as it stands, and what setting it has meant.
//
// With `rec_sdk_admission`, a threshold of 0 stops the counting for good and leaves the threshold,
// one that is raised hides the rows of keys below it, and a checkpoint keeps both. Otherwise 0
// admits every key and counts none, a row is always seen, and a restore undoes a change.
class Admission {
 public:
  explicit Admission(const TableConfig& config)
      : config_(config), threshold_(config.access_threshold) {}

  int64_t threshold() const { return threshold_; }
  // What an occurrence adds to its key's count.
  int64_t weight() const {
    const bool is_counting = config_.rec_sdk_admission ? !is_stopped_ : threshold_ != 0;
    return is_counting ? config_.count_per_occurrence : 0;
  }
  // Whether a key with a row can be below the threshold, and must then be treated as having none.
  bool hides() const { return hides_; }
  void set_hides(bool hides) { hides_ = hides; }

  void Set(int64_t threshold) {
    if (config_.rec_sdk_admission && threshold == 0) {
      is_stopped_ = true;
    } else {
      threshold_ = threshold;
      is_changed_ = true;
    }
  }

  void AddTo(TableState* state) const {
    if (!config_.rec_sdk_admission) return;
    if (is_changed_) (*state)["access_threshold"] = threshold_;
    if (is_stopped_) (*state)["counting_stopped"] = 1;
    if (hides_) (*state)["hidden_below"] = threshold_;
  }

  void Load(const TableState& state) {
    if (!config_.rec_sdk_admission) return;
    if (const int64_t saved = ValueIn(state, "access_threshold", 0); saved > 0) Set(saved);
    is_stopped_ = ValueIn(state, "counting_stopped", 0) != 0;
  }

 private:
  const TableConfig& config_;
  int64_t threshold_;
  bool is_changed_ = false;
  bool is_stopped_ = false;
  bool hides_ = false;
};

}  // namespace mxrec
