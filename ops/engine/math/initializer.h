#pragma once

#include <cstdint>
#include <utility>

#include "engine/table/config.h"

namespace mxrec {

// Makes new rows. A row depends on nothing but the seed, the table's name and the key.
class Initializer {
  static constexpr size_t kRows = 32;

 public:
  // `config` outlives it. `seed` stands in for the seed in `config`.
  Initializer(const TableConfig& config, uint64_t seed);

  // Fills stored rows several at a time, and the last when it is destroyed. Each thread makes its
  // own.
  class Filler {
   public:
    explicit Filler(const Initializer& initializer) : initializer_(initializer) {}
    Filler(const Filler&) = delete;
    Filler& operator=(const Filler&) = delete;
    ~Filler() { initializer_.Fill(keys_, rows_, size_); }

    void Add(Key key, std::byte* row) {
      keys_[size_] = key;
      rows_[size_] = row;
      if (++size_ == kRows) initializer_.Fill(keys_, rows_, std::exchange(size_, 0));
    }

   private:
    const Initializer& initializer_;
    Key keys_[kRows];
    std::byte* rows_[kRows];
    size_t size_ = 0;
  };

 private:
  void Fill(const Key* keys, std::byte* const* rows, size_t n) const;
  void Draw(const Key* keys, float* const* rows, size_t n) const;

  const InitializerConfig& config_;
  DType dtype_;
  size_t dim_;
  uint64_t salt_;
};

}  // namespace mxrec
