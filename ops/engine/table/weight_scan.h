#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <utility>
#include <vector>

#include "engine/base/keys.h"
#include "engine/base/parallel.h"
#include "engine/math/vector.h"
#include "engine/table/record_layout.h"

namespace mxrec {

// Shows rows to a sink, on several threads at once and in no particular order: float32 ones where
// they lie, and others as widened copies.
class WeightScan {
 public:
  // No two calls at a time have the same `worker`. The pointers last for the call only.
  using Sink =
      std::function<void(size_t worker, const Key* keys, const float* const* rows, size_t n)>;

  // The rows that one worker has listed, and not yet shown.
  class Block {
   public:
    void Add(Key key, const std::byte* weights) {
      keys_[size_] = key;
      rows_[size_] = reinterpret_cast<const float*>(weights);
      size_ += key != kNoKey;
    }

   private:
    friend class WeightScan;
    std::vector<Key> keys_ = std::vector<Key>(kMostInPiece + 1);
    std::vector<const float*> rows_ = std::vector<const float*>(kMostInPiece + 1);
    size_t size_ = 0;
    std::vector<float> widened_;
  };

  static constexpr size_t kMostInPiece = 8192;

  WeightScan(const Field& weights, size_t workers, Sink sink)
      : weights_(weights), blocks_(workers), sink_(std::move(sink)) {}

  // From now on it leaves out the keys for which this is false.
  void Filter(std::function<bool(Key)> is_shown) { is_shown_ = std::move(is_shown); }

  // `list(piece, block)` adds at most kMostInPiece rows. Those of kNoKey are left out.
  template <typename List>
  void Pieces(size_t pieces, const List& list) {
    std::atomic<size_t> next{0};
    std::vector<std::function<void()>> tasks;
    for (size_t worker = 0; worker < std::min(blocks_.size(), pieces); ++worker) {
      tasks.emplace_back([&, worker] {
        Block block = std::move(blocks_[worker]);  // Away from the other workers' cache lines.
        for (size_t piece = next++; piece < pieces; piece = next++) {
          list(piece, block);
          Show(worker, block);
        }
        blocks_[worker] = std::move(block);
      });
    }
    RunAll(tasks);
  }

  // `n` rows that lie `stride` bytes apart. `key_of(i)` is the key of each.
  template <typename KeyOf>
  void Array(const std::byte* rows, size_t n, size_t stride, const KeyOf& key_of) {
    const size_t length = std::min(kMostInPiece, (n / (4 * blocks_.size()) / 256 + 1) * 256);
    Pieces((n + length - 1) / length, [&](size_t piece, Block& block) {
      const size_t begin = piece * length, end = std::min(n, begin + length);
      for (size_t i = begin; i < end; ++i) block.Add(key_of(i), rows + i * stride);
    });
  }

  // For a scan of records of this size, whose weights come first.
  auto OfRecords(size_t record_bytes) {
    return [this, record_bytes](const Key* keys, const std::byte* records, size_t n) {
      Array(records, n, record_bytes, [keys](size_t i) { return keys[i]; });
    };
  }

 private:
  void Show(size_t worker, Block& block) const {
    size_t n = std::exchange(block.size_, 0);
    if (is_shown_) {
      for (size_t i = 0; i < n; ++i) {
        const Key key = block.keys_[i];
        block.Add(is_shown_(key) ? key : kNoKey,
                  reinterpret_cast<const std::byte*>(block.rows_[i]));
      }
      n = std::exchange(block.size_, 0);
    }
    if (weights_.dtype != DType::kFloat32) return ShowWidened(worker, block, n);
    if (n != 0) sink_(worker, block.keys_.data(), block.rows_.data(), n);
  }

  void ShowWidened(size_t worker, Block& block, size_t n) const {
    constexpr size_t kRowsAtOnce = 256, kAhead = 8;
    const auto stored = [&](size_t i) { return AsBytes(block.rows_[i]); };
    const RowCodec codec = RowCodec::Of(weights_.dtype);
    const size_t dim = weights_.width;
    block.widened_.resize(kRowsAtOnce * dim);
    for (size_t begin = 0; begin < n; begin += kRowsAtOnce) {
      const size_t end = std::min(n, begin + kRowsAtOnce);
      for (size_t i = begin; i < end; ++i) {
        if (i + kAhead < n) PrefetchRow(stored(i + kAhead), weights_.bytes());
        float* const row = &block.widened_[(i - begin) * dim];
        codec.widen(stored(i), dim, row);
        block.rows_[i] = row;
      }
      sink_(worker, &block.keys_[begin], &block.rows_[begin], end - begin);
    }
  }

  const Field weights_;
  std::vector<Block> blocks_;
  Sink sink_;
  std::function<bool(Key)> is_shown_;
};

}  // namespace mxrec
