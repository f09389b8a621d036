#include "engine/table/step_tracker.h"

#include <algorithm>

#include "engine/base/error.h"

namespace mxrec {

bool StepTracker::Enter(StepId step) {
  if (current_ == step) return false;
  if (std::find(ended_.begin(), ended_.end(), step) != ended_.end()) RefuseOverlap();
  End();
  current_ = step;
  return true;
}

void StepTracker::CheckCurrent(StepId step) const {
  if (current_ != step) RefuseOverlap();
}

void StepTracker::End() {
  if (lease_.use_count() > 1) RefuseOverlap();
  if (current_) ended_[ends_++ % ended_.size()] = current_;
  current_.reset();
}

void StepTracker::RefuseOverlap() const {
  Fail(Code::kFailedPrecondition, "Table '", table_name_,
       "' refused a step, because the cache rows now belong to another. Run one training step at a "
       "time, with the lookup and its update in the same Session.run, and evict or restore only "
       "between steps.");
}

}  // namespace mxrec
