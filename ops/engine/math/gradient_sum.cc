#include "engine/math/gradient_sum.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "engine/base/parallel.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

// Threads own the result's rows in alternating stripes, which spreads the frequent keys over them.
constexpr size_t kStripeRows = 64;
constexpr size_t kSumBlock = 1024;

// The stripes whose number is `part` modulo `parts`, from one key of one lookup on.
struct Share {
  uint32_t part = 0;
  uint32_t parts = 1;  // A power of two.
  size_t lookup = 0;
  size_t key = 0;

  bool Owns(int32_t target) const {
    return (target >= 0) & ((static_cast<uint32_t>(target) / kStripeRows & (parts - 1)) == part);
  }
};

// Each share reads through all the keys, so the work is divided only for a thread that has come.
class Shares {
 public:
  explicit Shares(size_t threads) : threads_(threads) { offered_.reserve(threads); }

  // Waits until there is a share to take, or until all are done.
  std::optional<Share> Take() {
    std::unique_lock<std::mutex> lock(mutex_);
    if (taken_ == 0) return ++taken_, ++working_, Share();
    for (++wanted_; offered_.empty(); lock.lock()) {
      if (working_ == 0) return std::nullopt;
      lock.unlock();
      std::this_thread::yield();
    }
    const Share share = offered_.back();
    offered_.pop_back();
    return share;
  }

  // Gives half of `share` to a thread that waits, unless a larger share is left to divide.
  void Offer(Share& share) {
    if (wanted_.load(std::memory_order_relaxed) == 0) return;
    std::lock_guard<std::mutex> lock(mutex_);
    if (wanted_ == 0 || share.parts > taken_ || taken_ == threads_) return;
    --wanted_, ++taken_, ++working_;
    offered_.push_back({share.part + share.parts, 2 * share.parts, share.lookup, share.key});
    share.parts *= 2;
  }

  void Finish() {
    std::lock_guard<std::mutex> lock(mutex_);
    --working_;
  }

 private:
  const size_t threads_;
  std::mutex mutex_;
  std::vector<Share> offered_;
  std::atomic<int> wanted_{0};
  size_t taken_ = 0, working_ = 0;
};

struct Result {
  size_t dim;
  const int32_t* targets;
  float* sums;
  uint8_t* begun;  // For each row. One that is not stands for `zeros`, which saves filling it.
  const float* zeros;
};

MXREC_VECTORIZED void AddBlock(const LookupGradient& lookup, const Share share,
                               const Result result) {
  const Occurrences keys = lookup.keys;
  const size_t dim = result.dim, ahead = RowsAhead(dim);
  const size_t end = std::min(keys.n, share.key + kSumBlock);
  uint32_t sources[kSumBlock];
  int32_t owned[kSumBlock];
  size_t n = 0;
  if (result.targets == nullptr && share.parts == 1) {
    for (size_t i = share.key; i < end; ++i, ++n)
      sources[n] = i, owned[n] = keys.inverse_indices[i];
  } else {
    for (size_t i = share.key; i < end; ++i) {
      const int32_t index = keys.inverse_indices[i];
      const int32_t target = result.targets != nullptr ? result.targets[index] : index;
      sources[n] = static_cast<uint32_t>(i);
      owned[n] = target;
      n += share.Owns(target);
    }
  }
  const float* const gradients = lookup.gradient;
  const auto gradient_of = [&](size_t i) MXREC_INLINE {
    return gradients + (keys.bags != nullptr ? keys.bags[sources[i]] : sources[i]) * dim;
  };
  const auto prefetch = [&](size_t i) MXREC_INLINE {
    PrefetchRow(result.sums + owned[i] * dim, dim);
    PrefetchRow(gradient_of(i), dim);
  };
  for (size_t i = 0; i < std::min(n, ahead); ++i) prefetch(i);
  for (size_t i = 0; i < n; ++i) {
    if (i + ahead < n) prefetch(i + ahead);
    const float* gradient = gradient_of(i);
    const float weight = keys.weights != nullptr ? keys.weights[sources[i]] : 1.0f;
    float* sum = result.sums + owned[i] * dim;
    const float* const choices[] = {result.zeros, sum};
    const float* before = choices[std::exchange(result.begun[owned[i]], 1)];
    ForEachColumn(dim, [&](size_t c) MXREC_INLINE { sum[c] = before[c] + weight * gradient[c]; });
  }
}

MXREC_VECTORIZED size_t CountTargets(const uint8_t* reached, const int32_t* rows, size_t n) {
  uint32_t count = 0;
  for (size_t i = 0; i < n; ++i) count += reached[i] & (rows[i] >= 0);
  return count;
}

}  // namespace

GradientSum::GradientSum(const int32_t* rows, size_t unique,
                         const std::vector<LookupGradient>& lookups)
    : rows_(rows), lookups_(lookups), unique_(unique) {
  std::vector<uint8_t> flags(unique);
  uint8_t* const reached = flags.data();
  for (const LookupGradient& lookup : lookups) {
    const Occurrences keys = lookup.keys;
#pragma GCC unroll 8
    for (size_t i = 0; i < keys.n; ++i) reached[keys.inverse_indices[i]] = 1;
  }
  size_ = CountTargets(reached, rows, unique);
  if (size_ == unique) return;
  targets_.resize(unique);
  for (size_t i = 0, next = 0; i < unique; ++i) {
    const bool counts = reached[i] & (rows[i] >= 0);
    targets_[i] = counts ? static_cast<int32_t>(next) : -1;
    next += counts;
  }
}

void GradientSum::Write(size_t dim, int32_t* rows, float* sums) const {
  if (size_ == unique_) std::copy_n(rows_, size_, rows);
  for (size_t i = 0; i < targets_.size(); ++i) {
    if (targets_[i] >= 0) rows[targets_[i]] = rows_[i];
  }
  size_t keys = 0;
  for (const LookupGradient& lookup : lookups_) keys += lookup.keys.n;
  const size_t threads = std::clamp<size_t>(keys / (4 * GrainOfRows(dim)), 1, Threads());

  // A stripe's flags fill one cache line, which is then one thread's alone.
  struct alignas(kStripeRows) Flags {
    uint8_t rows[kStripeRows];
  };
  std::vector<Flags> begun(size_ / kStripeRows + 1);
  const std::vector<float> zeros(dim);
  const Result result{dim, size_ == unique_ ? nullptr : targets_.data(), sums,
                      reinterpret_cast<uint8_t*>(begun.data()), zeros.data()};
  Shares shares(threads);
  ParallelFor(threads, 1, [&](size_t, size_t) {
    std::optional<Share> share = shares.Take();
    if (!share) return;
    for (; share->lookup < lookups_.size(); ++share->lookup, share->key = 0) {
      for (; share->key < lookups_[share->lookup].keys.n; share->key += kSumBlock) {
        shares.Offer(*share);
        AddBlock(lookups_[share->lookup], *share, result);
      }
    }
    shares.Finish();
  });
}

}  // namespace mxrec
