// Training: planning and swapping. Reading, saving and loading are in row_store_io.cc.

#include "engine/table/row_store.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/base/select.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

constexpr size_t kProbeGrain = 4096;
constexpr size_t kMovesInBurst = 16;

}  // namespace

RowStore::RowStore(const TableConfig& config, uint64_t seed)
    : config_(config),
      seed_(seed),
      initializer_(config, seed),
      admission_(config),
      index_(config.first_cache_rows()),
      cache_(config.cache_rows, config.capacity() > config.first_cache_rows(),
             config.cache_start_rows),
      ddr_(config.layout.record_bytes(), config.ssd_rows > 0, config.max_ram_bytes),
      ssd_(config.ssd_rows > 0 ? SsdTier::Open(config, &index_, &ddr_) : nullptr),
      key_stats_(config.keeps_history() ? std::make_unique<KeyStats>(config) : nullptr),
      strings_(config.keep_strings ? std::make_unique<KeyStrings>() : nullptr) {
  if (config.value_dtype() != DType::kFloat32) cache_.KeepKeys();
}

Stats RowStore::stats() const {
  const auto figure = [](size_t value) { return static_cast<int64_t>(value); };
  Stats stats = {
      {"keys", figure(size())},
      {"cache_keys", figure(cache_.size())},
      {"ddr_keys", figure(ddr_.size())},
      {"ssd_keys", figure(ssd_ ? ssd_->size() : 0)},
      {"counted_keys", figure(key_stats_ ? key_stats_->size() : 0)},
      {"cache_bytes", figure(cache_.size() * config_.layout.record_bytes())},
      {"ddr_bytes", figure(ddr_.bytes())},
      {"index_bytes", figure(BookkeepingBytes())},
      {"steps", counters_.steps},
      {"cache_hits", counters_.cache_hits},
      {"ddr_hits", counters_.ddr_hits},
      {"ssd_hits", counters_.ssd_hits},
      {"admitted", counters_.admitted},
      {"rejected", counters_.rejected},
      {"swapped_out", counters_.swapped_out},
      {"evicted", counters_.evicted},
      {"evicted_when_full", counters_.evicted_when_full},
      {"peak_step_keys", counters_.peak_step_keys},
      {"assigned", counters_.assigned},
      {"removed", counters_.removed},
      {"skipped_updates", counters_.skipped_updates},
      {"planned_ahead", counters_.planned_ahead},
      {"planned_late", counters_.planned_late},
      {"ignored_timestamps", key_stats_ ? key_stats_->clock().ignored() : 0},
  };
  if (ssd_) ssd_->AddStats(&stats);
  if (strings_) stats.emplace_back("strings", figure(strings_->size()));
  if (config_.cache_start_rows > 0) stats.emplace_back("cache_rows", figure(cache_.rows()));
  return stats;
}

size_t RowStore::BookkeepingBytes() const {
  return index_.bytes() + cache_.bytes() + (key_stats_ ? key_stats_->bytes() : 0) +
         (ssd_ ? ssd_->ram_bytes() : 0) + removed_.capacity() * sizeof(Key) +
         (strings_ ? strings_->bytes() : 0);
}

void RowStore::CheckRam(size_t more_ddr_records) const {
  if (config_.max_ram_bytes == kOff) return;
  const size_t records = ssd_ ? 0 : ddr_.size() + more_ddr_records;
  const size_t needed = BookkeepingBytes() + records * config_.layout.record_bytes();
  if (needed <= static_cast<size_t>(config_.max_ram_bytes)) return;
  Fail(Code::kResourceExhausted, "Table '", config_.name, "' needs ", needed,
       " bytes of host RAM for its ", size(), " keys and this step's, and max_ram_bytes allows ",
       config_.max_ram_bytes, ". Raise max_ram_bytes, ",
       ssd_ ? "" : "add an SSD tier with ssd_vocabulary_size, ", "or evict keys.");
}

void RowStore::CheckRoomFor(size_t new_keys) const {
  if (size() + new_keys <= static_cast<size_t>(config_.capacity())) return;
  const char* setting = config_.ssd_rows > 0   ? "ssd_vocabulary_size"
                        : config_.ddr_rows > 0 ? "host_vocabulary_size"
                                               : "device_vocabulary_size";
  Fail(Code::kResourceExhausted, "Table '", config_.name, "' is full: it holds ", size(),
       " keys, its capacity", config_.ranks > 1 ? " on this rank" : "", " is ", config_.capacity(),
       ", and ", new_keys, " more are needed. Raise ", setting,
       ", evict keys, pass when_full=\"evict\", or call init(use_dynamic_expansion=True).");
}

void RowStore::Settle() {
  if (!ssd_) return ddr_.ReleaseEmptyChunks();
  constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();
  size_t records = config_.ddr_rows, bytes = kNoLimit;
  if (config_.max_ram_bytes != kOff) {
    const auto allowed = static_cast<size_t>(config_.max_ram_bytes);
    bytes = allowed - std::min(allowed, BookkeepingBytes());
    if (records == 0) records = kNoLimit;
  }
  ssd_->Settle(records, bytes);
}

void RowStore::UnpinAll() {
  cache_.BeginStep();
  step_rows_.Clear();
  step_keys_.clear();
}

// A cache that grows takes room for two such steps.
void RowStore::FitCache(size_t step_keys) {
  counters_.peak_step_keys = std::max<int64_t>(counters_.peak_step_keys, step_keys);
  if (step_keys > cache_.rows()) cache_.Grow(std::min<size_t>(config_.cache_rows, 2 * step_keys));
}

void RowStore::Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t time) {
  if (!key_stats_) return;
  CheckRam(0);
  if (config_.clock_counts_steps()) time = std::clamp<int64_t>(clock(), 0, INT64_MAX - 1) + 1;
  if (config_.evicts_when_full) observed_.insert(observed_.end(), keys, keys + n);
  Count(keys, occurrences, n, time);
}

void RowStore::Count(const Key* keys, const int32_t* occurrences, size_t n, int64_t time) {
  if (!key_stats_) return;
  key_stats_->Advance(time);
  key_stats_->Observe(keys, occurrences, n, admission_.weight());
  schedule_.is_behind = config_.eviction_threshold != kOff;
}

// With `uncounted`, once the occurrences at that index are counted.
bool RowStore::Admits(Key key, const int32_t* uncounted, size_t index) const {
  const int64_t threshold = admission_.threshold();
  if (threshold <= 0) return true;
  if (uncounted == nullptr) return key_stats_->CountOf(key) >= threshold;
  return key_stats_->CountAfter(key, uncounted[index], admission_.weight()) >= threshold;
}

void RowStore::SetAccessThreshold(int64_t threshold) {
  const int64_t before = admission_.threshold();
  admission_.Set(threshold);
  if (admission_.threshold() != before) FindHidden();
}

// Counts only grow, so no key is hidden later unless one is now.
void RowStore::FindHidden() {
  if (!config_.rec_sdk_admission) return;
  bool found = false;
  index_.ForEach([&](Key key, Location, bool) { found = found || !Admits(key); });
  admission_.set_hides(found);
}

void RowStore::Hide(const Key* keys, size_t n, Location* locations,
                    const int32_t* uncounted) const {
  if (!admission_.hides()) return;
  for (size_t i = 0; i < n; ++i) {
    if (locations[i] != kNowhere && !Admits(keys[i], uncounted, i)) locations[i] = kNowhere;
  }
}

void RowStore::CountWith(std::shared_ptr<SharedCounts> shared) {
  if (key_stats_ && config_.access_threshold != kOff) key_stats_->Join(std::move(shared));
}

SwapPlan RowStore::Plan(const Key* keys, size_t n, int32_t* rows, const int32_t* uncounted) {
  if (!observed_.empty()) MakeRoomForObserved();
  Settle();
  is_touched_ |= !cache_.is_rehearsing();
  // A location in the cache is its row, so the common case needs no second array.
  auto* locations = reinterpret_cast<Location*>(rows);
  std::atomic<bool> any_miss{false};
  ParallelFor(n, kProbeGrain, [&](size_t begin, size_t end) {
    if (config_.max_increments > 0 && !cache_.is_rehearsing()) {
      index_.FindAndSetDirty(keys + begin, end - begin, locations + begin);
    } else {
      index_.Find(keys + begin, end - begin, locations + begin);
    }
    Hide(keys + begin, end - begin, locations + begin, uncounted ? uncounted + begin : nullptr);
    if (!std::all_of(locations + begin, locations + end, [](Location at) { return InCache(at); }))
      any_miss = true;
  });
  const size_t searched = any_miss ? n : 0;
  std::vector<uint32_t> missed(searched);
  const size_t misses =
      Select(searched, missed.data(), [&](size_t i) { return !InCache(locations[i]); });

  SwapPlan plan;
  plan.moves.reserve(misses);
  size_t new_keys = 0, rejected = 0;
  for (size_t miss = 0; miss < misses; ++miss) {
    const uint32_t i = missed[miss];
    const Location source = std::exchange(locations[i], static_cast<Location>(kNoRow));
    if (keys[i] == kNoKey) continue;
    if (source == kNowhere && !Admits(keys[i], uncounted, i)) {
      ++rejected;
      continue;
    }
    new_keys += source == kNowhere;
    missed[plan.moves.size()] = i;
    plan.moves.push_back({keys[i], source, kNoRow, kNoKey});
  }
  const size_t moves = plan.moves.size();
  cache_.Touch(rows, n);
  FitCache(step_rows_.Add(rows, n, n - misses) + moves);
  CheckRoomFor(new_keys);
  if (moves > cache_.available()) {
    Fail(Code::kResourceExhausted, "The cache of table '", config_.name, "' has ",
         config_.cache_rows, " rows", config_.ranks > 1 ? " on this rank" : "",
         ", and this step needs ", config_.cache_rows - cache_.available() + moves,
         " for its distinct keys. ",
         config_.cache_start_rows > 0
             ? "Give device_vocabulary_size a larger number in place of \"auto\""
             : "Raise device_vocabulary_size, with room to spare since a later step may need more, "
               "make it \"auto\" on the CPU backend",
         ", or use smaller batches.");
  }
  if (new_keys > 0) CheckRam(new_keys - std::min<size_t>(new_keys, cache_.rows() - cache_.size()));

  std::vector<int32_t> taken(moves);
  cache_.Take(moves, taken.data());
  for (size_t i = 0; i < moves; ++i) {
    plan.moves[i].row = rows[missed[i]] = taken[i];
    plan.moves[i].victim = cache_.occupant(taken[i]);
  }
  step_rows_.Extend(taken);
  counters_.cache_hits += n - misses;
  counters_.rejected += rejected;
  return plan;
}

Rounding RowStore::rounding() const {
  return {config_.value_dtype(), seed_, static_cast<uint64_t>(updates_),
          cache_.complemented_keys()};
}

Rounding RowStore::NextRounding() {
  const Rounding next = rounding();
  ++updates_;
  return next;
}

void RowStore::Cancel(const SwapPlan& plan) {
  for (const SwapPlan::Move& move : plan.moves) cache_.GiveBack(move.row);
}

// All of a swap that can fail. On a throw it is undone, and the plan is cancelled. A rehearsed
// plan stands, and its records have been read already.
RowStore::Staging RowStore::Stage(const SwapPlan& plan) {
  const std::vector<SwapPlan::Move>& moves = plan.moves;
  Staging staging;
  std::vector<uint32_t> fresh_records;
  size_t indexed = 0;
  try {
    std::vector<Key> ssd_keys;
    std::vector<Location> ssd_locations;
    size_t homeless_victims = 0;
    staging.sources.resize(moves.size());
    for (size_t i = 0; i < moves.size(); ++i) {
      homeless_victims += moves[i].victim != kNoKey && !InDdr(moves[i].source);
      if (!OnSsd(moves[i].source) || cache_.is_rehearsing()) continue;
      staging.sources[i].from_ssd = static_cast<uint32_t>(ssd_keys.size());
      ssd_keys.push_back(moves[i].key);
      ssd_locations.push_back(moves[i].source);
    }
    staging.from_ssd = ReadFromSsd(ssd_keys.data(), ssd_locations.data(), ssd_keys.size());
    ddr_.Allocate(homeless_victims, &fresh_records);
    for (; indexed < moves.size(); ++indexed) {
      InBursts<kBurst>(indexed, moves.size(), [&](size_t i) MXREC_INLINE {
        if (moves[i].source == kNowhere) index_.Prefetch(moves[i].key);
      });
      if (moves[indexed].source == kNowhere) index_.Insert(moves[indexed].key, moves[indexed].row);
    }
    if (strings_) TakeOfferedStrings();
  } catch (...) {
    for (size_t i = 0; i < indexed; ++i) {
      if (moves[i].source != kNowhere) continue;
      index_.Erase(moves[i].key);
      if (strings_) strings_->Erase(moves[i].key);
    }
    for (uint32_t record : fresh_records) ddr_.Free(record);
    if (!cache_.is_rehearsing()) Cancel(plan);
    throw;
  }
  for (size_t i = 0, next = 0; i < moves.size(); ++i) {
    if (InDdr(moves[i].source)) {
      staging.sources[i].record = moves[i].source - kDdrBase;
    } else if (moves[i].victim != kNoKey) {
      staging.sources[i].record = fresh_records[next++];
    }
  }
  return staging;
}

// `address(i, f)` is where field f of move i's record comes from and goes to.
template <typename Address>
void RowStore::Exchange(const SwapPlan& plan, Address address) {
  const std::vector<SwapPlan::Move>& moves = plan.moves;
  const Staging staging = Stage(plan);
  const RecordLayout& layout = config_.layout;
  const size_t fields = layout.size(), record_bytes = layout.record_bytes();

  const auto stored_record = [&](size_t i) MXREC_INLINE {
    const bool has_one = (moves[i].victim != kNoKey) | InDdr(moves[i].source);
    return has_one ? ddr_.data(staging.sources[i].record) : nullptr;
  };
  // For move `at` of the `n` from `begin`. Each kind of address has a burst of its own.
  const auto prefetch = [&](size_t begin, size_t at, size_t n) MXREC_INLINE {
    const auto burst = [&](auto of_move) MXREC_INLINE {
      InBursts<kMovesInBurst>(at, n, [&](size_t j) MXREC_INLINE { of_move(begin + j); });
    };
    for (size_t f = 0; f < fields; ++f) {
      const size_t bytes = layout[f].bytes();
      burst([&](size_t i) MXREC_INLINE { PrefetchRow(address(i, f), bytes); });
    }
    burst([&](size_t i) MXREC_INLINE {
      if (const std::byte* stored = stored_record(i)) PrefetchRow(stored, record_bytes);
    });
    burst([&](size_t i) MXREC_INLINE {
      if (moves[i].source != kNowhere) index_.Prefetch(moves[i].key);
      if (moves[i].victim != kNoKey) index_.Prefetch(moves[i].victim);
    });
  };
  const auto exchange = [&](size_t i, Initializer::Filler& new_rows) {
    // Copies, since a store to bytes may alias anything, which would then be read again.
    const SwapPlan::Move move = moves[i];
    const auto [record, from_ssd] = staging.sources[i];
    std::byte* const stored = stored_record(i);
    const std::byte* const incoming =
        OnSsd(move.source) ? &staging.from_ssd[from_ssd * record_bytes] : layout.initial_record();
    for (size_t f = 0; f < fields; ++f) {
      const size_t offset = layout[f].offset, bytes = layout[f].bytes();
      std::byte* const cached = address(i, f);
      if (InDdr(move.source)) {
        SwapRows(cached, stored + offset, bytes);
        continue;
      }
      if (move.victim != kNoKey) CopyRow(stored + offset, cached, bytes);
      if (f == 0 && move.source == kNowhere) {
        new_rows.Add(move.key, cached);
      } else {
        CopyRow(cached, incoming + offset, bytes);
      }
    }
    cache_.Assign(move.row, move.key);
    if (move.source != kNowhere) index_.Set(move.key, move.row);
    if (move.victim != kNoKey) {
      index_.Set(move.victim, kDdrBase + record);
      ddr_.SetKey(record, move.victim);
    }
  };
  ParallelFor(moves.size(), GrainOfBytes(2 * record_bytes), [&](size_t begin, size_t end) {
    Initializer::Filler new_rows(initializer_);
    for (size_t i = begin; i < end; ++i) {
      if ((i - begin) % kMovesInBurst == 0) prefetch(begin, i - begin, end - begin);
      exchange(i, new_rows);
    }
  });
  Retire(plan);
}

// Once the records have moved: frees the places that they left, and counts them.
void RowStore::Retire(const SwapPlan& plan) {
  for (const SwapPlan::Move& move : plan.moves) {
    if (InDdr(move.source) & (move.victim == kNoKey)) ddr_.Free(move.source - kDdrBase);
    if (OnSsd(move.source)) ssd_->Free(move.source);
    counters_.ddr_hits += InDdr(move.source);
    counters_.ssd_hits += OnSsd(move.source);
    counters_.admitted += move.source == kNowhere;
    counters_.swapped_out += move.victim != kNoKey;
  }
}

void RowStore::Swap(const SwapPlan& plan) {
  const RecordLayout& layout = config_.layout;
  Exchange(plan, [&](size_t i, size_t f) {
    return buffers_.fields[f] + plan.moves[i].row * layout[f].bytes();
  });
}

void RowStore::SwapPacked(const SwapPlan& plan, std::byte* records) {
  const RecordLayout& layout = config_.layout;
  Exchange(plan, [&](size_t i, size_t f) {
    return records + i * layout.record_bytes() + layout[f].offset;
  });
}

void RowStore::TakeBack(const SwapPlan& plan, const std::byte* records) {
  const size_t bytes = config_.layout.record_bytes();
  std::vector<uint32_t> homes;
  ddr_.Allocate(plan.moves.size(), &homes);
  for (size_t i = 0; i < homes.size(); ++i) {
    const SwapPlan::Move& move = plan.moves[i];
    CopyRow(ddr_.data(homes[i]), records + i * bytes, bytes);
    ddr_.SetKey(homes[i], move.key);
    index_.Set(move.key, kDdrBase + homes[i]);
    cache_.Free(move.row);
  }
}

void RowStore::Remove(Key key, Location location) {
  is_touched_ = true;
  if (InCache(location)) {
    cache_.Free(static_cast<int32_t>(location));
  } else if (InDdr(location)) {
    ddr_.Free(location - kDdrBase);
  } else {
    ssd_->Free(location);
  }
  index_.Erase(key);
  if (strings_) strings_->Erase(key);
}

size_t RowStore::Evict() {
  schedule_.waits = false;
  if (config_.eviction_threshold == kOff) return 0;
  return Drop(key_stats_->OlderThan(config_.eviction_threshold));
}

size_t RowStore::Drop(const std::vector<Key>& keys) {
  if (config_.max_increments > 0) removed_.insert(removed_.end(), keys.begin(), keys.end());
  const size_t before = size();
  for (Key key : keys) {
    const Location location = index_.Find(key);
    if (location != kNowhere) Remove(key, location);
    key_stats_->Erase(key);
  }
  counters_.evicted += before - size();
  return before - size();
}

}  // namespace mxrec
