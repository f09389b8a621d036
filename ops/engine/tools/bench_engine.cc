// The engine alone against a bare loop that does the same work: dedup, prefetched probes, gather,
// segment sum and a fused Adagrad update, all keys cached.
//
// Usage: bench_engine KEYS_FILE BATCHES DIM ROUNDS, where the file is raw int64. It prints one line
// for each round: the seconds that a warm step takes in the engine, and in the bare loop.

#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <thread>

#include "engine/math/dedup.h"
#include "engine/math/gradient_sort.h"
#include "engine/math/vector.h"
#include "engine/table/fetched_rows.h"
#include "engine/table/table.h"

namespace mxrec {
namespace {

constexpr size_t kRows = 3 << 20;
constexpr float kRate = 0.01f, kAccumulator = 0.1f;

struct Workload {
  std::vector<Key> keys;
  size_t batches, n, dim;
  Pages gradients, expanded;
};

class EngineLoop {
 public:
  explicit EngineLoop(Workload& work)
      : work_(work),
        table_(Config(work.dim)),
        weights_(kRows * work.dim * 4),
        accumulators_(kRows * work.dim * 4),
        sums_(work.n * work.dim * 4),
        inverse_indices_(work.n),
        rows_(work.n),
        summed_rows_(work.n),
        found_(new bool[work.n]) {
    table_.Reset();
  }

  void Step(const Key* keys) {
    const std::vector<std::byte*> fields = {weights_.as<std::byte>(),
                                            accumulators_.as<std::byte>()};
    dedup_.Begin(work_.n);
    dedup_.Add(keys, work_.n, inverse_indices_.data());
    const size_t unique = dedup_.size();
    table_
        .FetchInPlace(++step_, {fields, nullptr}, dedup_.keys(), unique, rows_.data(), found_.get())
        ->Read([&](Matrix rows) {
          GatherRows(rows, inverse_indices_.data(), work_.n, work_.expanded.as<float>());
        });
    const std::vector<LookupGradient> lookups = {
        {{work_.n, inverse_indices_.data()}, work_.gradients.as<float>()}};
    const OptimizerSpec adagrad = OptimizerSpec::From(1, &kRate, 1);
    if (work_.dim >= 32) {  // As `unsummed` in Python decides.
      const Segments sums =
          GradientSort(rows_.data(), unique, lookups).Arrange(work_.dim, summed_rows_.data());
      return table_.Update(step_, adagrad, fields, summed_rows_.data(), sums);
    }
    const GradientSum sum(rows_.data(), unique, lookups);
    sum.Write(work_.dim, summed_rows_.data(), sums_.as<float>());
    table_.Update(step_, adagrad, fields, summed_rows_.data(), sums_.as<float>(), sum.size());
  }

 private:
  static TableConfig Config(size_t dim) {
    TableConfig config;
    config.layout = RecordLayout(dim);
    config.cache_rows = kRows;
    config.layout.AddSlot("accumulator", kAccumulator);
    return config;
  }

  Workload& work_;
  Table table_;
  Dedup dedup_;
  Pages weights_, accumulators_, sums_;
  std::vector<int32_t> inverse_indices_, rows_, summed_rows_;
  std::unique_ptr<bool[]> found_;
  BatchId step_ = 0;
};

// Presized, with no checks, tiers or locks, on two threads that spin. Each row lies beside its
// accumulator, and is expanded straight from the table.
class BareLoop {
 public:
  explicit BareLoop(Workload& work)
      : work_(work),
        index_(kIndexSlots * sizeof(Entry)),
        records_(kRows * 2 * work.dim * 4),
        sums_(work.n * work.dim * 4),
        inverse_indices_(work.n),
        rows_(work.n) {
    for (size_t row = 0; row < kRows; ++row)
      std::fill_n(Record(row) + work.dim, work.dim, kAccumulator);
  }

  void Pass() {
    arrivals_ = 0;
    std::thread other([this] { Half(1); });
    Half(0);
    other.join();
  }

 private:
  static constexpr size_t kIndexSlots = 1 << 23, kAhead = 16, kStripe = 64;
  struct Entry {
    Key key;
    int32_t row;  // From 1; 0 is empty.
  };

  float* Record(size_t row) const { return records_.as<float>() + row * 2 * work_.dim; }
  static size_t SlotOf(Key key) { return static_cast<uint64_t>(key) * 0x9e3779b97f4a7c15ULL >> 41; }

  void Meet(size_t* meetings) {
    for (++arrivals_, *meetings += 2; arrivals_ < *meetings;) std::this_thread::yield();
  }

  void Half(size_t half) {
    size_t meetings = 0;
    std::vector<uint32_t> own(work_.n + 64);
    for (size_t batch = 0; batch < work_.batches; ++batch) {
      if (half == 0) {
        dedup_.Begin(work_.n);
        dedup_.Add(&work_.keys[batch * work_.n], work_.n, inverse_indices_.data());
      }
      Meet(&meetings);
      Probe(half);
      Meet(&meetings);
      if (has_new_keys_) {
        Meet(&meetings);
        if (half == 0) InsertNewKeys();
        Meet(&meetings);
      }
      Expand(half);
      Meet(&meetings);
      Sum(half, own.data());
      Update(half);
      Meet(&meetings);
    }
  }

  void Probe(size_t half) {
    const size_t unique = dedup_.size(), end = (half + 1) * unique / 2;
    const Key* keys = dedup_.keys();
    const Entry* index = index_.as<Entry>();
    for (size_t i = half * unique / 2; i < end; ++i) {
      if (i + kAhead < end) __builtin_prefetch(index + SlotOf(keys[i + kAhead]));
      size_t slot = SlotOf(keys[i]);
      while (index[slot].row != 0 && index[slot].key != keys[i]) slot = (slot + 1) % kIndexSlots;
      rows_[i] = index[slot].row;
      if (rows_[i] == 0) has_new_keys_ = true;
    }
  }

  void InsertNewKeys() {
    Entry* index = index_.as<Entry>();
    for (size_t i = 0; i < dedup_.size(); ++i) {
      if (rows_[i] != 0) continue;
      size_t slot = SlotOf(dedup_.keys()[i]);
      while (index[slot].row != 0) slot = (slot + 1) % kIndexSlots;
      index[slot] = {dedup_.keys()[i], rows_[i] = ++used_rows_};
    }
    has_new_keys_ = false;
  }

  MXREC_VECTORIZED void Expand(size_t half) {
    const size_t dim = work_.dim, ahead = 2 * RowsAhead(dim);
    const int32_t *rows = rows_.data(), *inverse_indices = inverse_indices_.data();
    const float* records = records_.as<float>();
    float* out = work_.expanded.as<float>();
    for (size_t i = half * work_.n / 2, end = (half + 1) * work_.n / 2; i < end; ++i) {
      if (i + ahead < end) PrefetchRow(records + rows[inverse_indices[i + ahead]] * 2 * dim, dim);
      CopyRow(out + i * dim, records + rows[inverse_indices[i]] * 2 * dim, dim);
    }
  }

  MXREC_VECTORIZED void Sum(size_t half, uint32_t* own) {
    const size_t dim = work_.dim, ahead = RowsAhead(2 * dim);
    const int32_t* inverse_indices = inverse_indices_.data();
    const float* gradients = work_.gradients.as<float>();
    float* sums = sums_.as<float>();
    size_t count = 0;
    for (size_t i = 0, n = work_.n; i < n; ++i) {
      own[count] = static_cast<uint32_t>(i);
      count += inverse_indices[i] / kStripe % 2 == half;
    }
    for (size_t j = 0; j < count; ++j) {
      PrefetchRow(gradients + own[j + ahead] * dim, dim);
      PrefetchRow(sums + inverse_indices[own[j + ahead]] * dim, dim);
      float* sum = sums + inverse_indices[own[j]] * dim;
      const float* gradient = gradients + own[j] * dim;
      ForEachColumn(dim, [&](size_t c) MXREC_INLINE { sum[c] += gradient[c]; });
    }
  }

  MXREC_VECTORIZED void Update(size_t half) {
    const size_t dim = work_.dim, ahead = RowsAhead(2 * dim), unique = dedup_.size();
    for (size_t stripe = half * kStripe; stripe < unique; stripe += 2 * kStripe) {
      for (size_t i = stripe; i < std::min(unique, stripe + kStripe); ++i) {
        const size_t next = i + ahead + (i + ahead >= stripe + kStripe) * kStripe;
        if (next < unique) PrefetchRow(Record(rows_[next]), 2 * dim);
        float *record = Record(rows_[i]), *sum = sums_.as<float>() + i * dim;
        ForEachColumn(dim, [&](size_t c) MXREC_INLINE {
          record[dim + c] += sum[c] * sum[c];
          record[c] -= kRate * sum[c] / std::sqrt(record[dim + c]);
          sum[c] = 0;
        });
      }
    }
  }

  Workload& work_;
  Dedup dedup_;
  Pages index_, records_, sums_;
  std::vector<int32_t> inverse_indices_, rows_;
  int32_t used_rows_ = 0;
  std::atomic<bool> has_new_keys_{false};
  std::atomic<size_t> arrivals_{0};
};

template <typename Run>
double Seconds(Run run) {
  const auto start = std::chrono::steady_clock::now();
  run();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

int Complain(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  return 1;
}

int Main(const char* path, size_t batches, size_t dim, int rounds) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file || batches == 0 || batches > 200 || dim == 0) {
    return Complain("It needs a readable file of 1 to 200 standard batches, and a dim above zero.");
  }
  const size_t n = file.tellg() / sizeof(Key) / batches;
  Workload work{
      std::vector<Key>(n * batches), batches, n, dim, Pages(n * dim * 4), Pages(n * dim * 4)};
  file.seekg(0).read(reinterpret_cast<char*>(work.keys.data()), work.keys.size() * sizeof(Key));
  std::fill_n(work.gradients.as<float>(), n * dim, 0.5f);
  const auto last_result = [&] {
    return std::vector<float>(work.expanded.as<float>(), work.expanded.as<float>() + n * dim);
  };

  EngineLoop engine(work);
  BareLoop bare(work);
  for (int round = -1; round < rounds; ++round) {
    const double ours = Seconds([&] {
      for (size_t batch = 0; batch < batches; ++batch) engine.Step(&work.keys[batch * n]);
    });
    const std::vector<float> expected = last_result();
    const double limit = Seconds([&] { bare.Pass(); });
    if (last_result() != expected) return Complain("The two loops gave different rows.");
    if (round >= 0) std::printf("%g %g\n", ours / batches, limit / batches);
  }
  return 0;
}

}  // namespace
}  // namespace mxrec

int main(int argc, char** argv) {
  if (argc != 5) return mxrec::Complain("Usage: bench_engine KEYS_FILE BATCHES DIM ROUNDS");
  return mxrec::Main(argv[1], std::atol(argv[2]), std::atol(argv[3]), std::atoi(argv[4]));
}
