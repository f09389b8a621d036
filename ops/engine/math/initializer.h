#pragma once

#include <cstdint>

#include "engine/table/options.h"

namespace mxrec {

// Makes new rows. A row depends on nothing but the seed, the table's name and the key.
class Initializer {
 public:
  // `options` outlives it. `seed` stands in for the seed in `options`.
  Initializer(const TableOptions& options, uint64_t seed);

  // Fills `row` [dim]. Any thread may call it.
  void Fill(Key key, float* row) const;

 private:
  const InitializerOptions& options_;
  size_t dim_;
  uint64_t salt_;
};

}  // namespace mxrec
