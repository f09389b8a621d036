#pragma once

#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

#include "engine/base/bytes.h"
#include "engine/math/expand.h"

namespace mxrec {

// A batch's unique rows as they were when it was fetched. They are read where they are, in the
// cache, and are copied only if the table is about to change while someone still holds this.
class FetchedRows {
 public:
  // `owner` keeps `cache` alive.
  FetchedRows(Matrix cache, std::shared_ptr<void> owner, const int32_t* rows, size_t n)
      : order_(rows, rows + n), owner_(std::move(owner)), matrix_(cache) {
    matrix_.rows = n;
    matrix_.order = order_.data();
  }

  // Calls `use(matrix)`. Any number of threads may read at once.
  template <typename Use>
  void Read(const Use& use) const {
    std::shared_lock lock(mutex_);
    use(matrix_);
  }

  // Waits for the readers, and then copies the rows. On a throw nothing has changed.
  void Detach() {
    std::unique_lock lock(mutex_);
    const Bytes copy = Bytes::Allocate(matrix_.rows * matrix_.dim * sizeof(float));
    CopyAllRows(matrix_, copy.as<float>());
    matrix_ = {copy.as<float>(), matrix_.rows, matrix_.dim};
    owner_ = copy.data;
  }

 private:
  mutable std::shared_mutex mutex_;
  const std::vector<int32_t> order_;
  std::shared_ptr<void> owner_;
  Matrix matrix_;
};

}  // namespace mxrec
