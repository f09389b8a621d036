#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace mxrec {

// The same for every op of one Session.run, and different for the next.
using StepId = int64_t;

// Knows which step a table's pinned rows belong to, and refuses the others. Not thread-safe.
class StepTracker {
 public:
  explicit StepTracker(const std::string& table_name) : table_name_(table_name) {}

  // Whether `step` begins with this call. Throws if it has ended, or if another holds a lease.
  bool Enter(StepId step);
  // Throws unless `step` is the current one.
  void CheckCurrent(StepId step) const;
  // Ends the current step, if there is one. Throws if it holds a lease.
  void End();
  // The current step cannot end while the result lives. Any thread may drop it.
  std::shared_ptr<void> Lease() const { return lease_; }

 private:
  [[noreturn]] void RefuseOverlap() const;

  const std::string& table_name_;
  std::optional<StepId> current_;
  std::array<std::optional<StepId>, 64> ended_;  // A ring of the latest.
  size_t ends_ = 0;
  std::shared_ptr<int> lease_ = std::make_shared<int>();
};

}  // namespace mxrec
