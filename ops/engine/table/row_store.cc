// Training: planning and swapping. Reading, saving and loading are in row_store_io.cc.

#include "engine/table/row_store.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "engine/base/error.h"
#include "engine/base/parallel.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

constexpr size_t kProbeGrain = 4096;
constexpr size_t kMovesAhead = 8;

}  // namespace

RowStore::RowStore(const TableOptions& options, uint64_t seed)
    : options_(options),
      seed_(seed),
      initializer_(options, seed),
      admission_(options),
      index_(options.cache_rows),
      cache_(options.cache_rows, options.capacity() > options.cache_rows),
      ddr_(options.record_floats(), options.ssd_rows > 0, options.max_ram_bytes),
      ssd_(options.ssd_rows > 0 ? SsdTier::Open(options, &index_, &ddr_) : nullptr),
      ledger_(options.keeps_history() ? std::make_unique<Ledger>(options) : nullptr) {}

Stats RowStore::stats() const {
  const auto figure = [](size_t value) { return static_cast<int64_t>(value); };
  Stats stats = {
      {"keys", figure(size())},
      {"cache_keys", figure(cache_.size())},
      {"ddr_keys", figure(ddr_.size())},
      {"ssd_keys", figure(ssd_ ? ssd_->size() : 0)},
      {"counted_keys", figure(ledger_ ? ledger_->size() : 0)},
      {"cache_bytes", figure(cache_.size() * options_.record_floats() * sizeof(float))},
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
      {"skipped_updates", counters_.skipped_updates},
      {"ignored_timestamps", ledger_ ? ledger_->clock().ignored() : 0},
  };
  if (ssd_) ssd_->AddStats(&stats);
  return stats;
}

size_t RowStore::BookkeepingBytes() const {
  return index_.bytes() + cache_.bytes() + (ledger_ ? ledger_->bytes() : 0) +
         (ssd_ ? ssd_->ram_bytes() : 0) + removed_.capacity() * sizeof(Key);
}

void RowStore::CheckRam(size_t more_ddr_records) const {
  if (options_.max_ram_bytes == kOff) return;
  const size_t records = ssd_ ? 0 : ddr_.size() + more_ddr_records;
  const size_t needed = BookkeepingBytes() + records * options_.record_floats() * sizeof(float);
  if (needed <= static_cast<size_t>(options_.max_ram_bytes)) return;
  Fail(Code::kResourceExhausted, "Table '", options_.name, "' needs ", needed,
       " bytes of host RAM for its ", size(), " keys and this step's, and max_ram_bytes allows ",
       options_.max_ram_bytes, ". Raise max_ram_bytes, ",
       ssd_ ? "" : "add an SSD tier with ssd_vocabulary_size, ", "or evict keys.");
}

void RowStore::CheckRoomFor(size_t new_keys) const {
  if (size() + new_keys <= static_cast<size_t>(options_.capacity())) return;
  const char* setting = options_.ssd_rows > 0   ? "ssd_vocabulary_size"
                        : options_.ddr_rows > 0 ? "host_vocabulary_size"
                                                : "device_vocabulary_size";
  Fail(Code::kResourceExhausted, "Table '", options_.name, "' is full: it holds ", size(),
       " keys, its capacity", options_.ranks > 1 ? " on this rank" : "", " is ",
       options_.capacity(), ", and ", new_keys, " more are needed. Raise ", setting,
       ", evict keys, or call init(use_dynamic_expansion=True).");
}

void RowStore::Settle() {
  if (!ssd_) return ddr_.ReleaseEmptyChunks();
  constexpr size_t kNoLimit = std::numeric_limits<size_t>::max();
  size_t records = options_.ddr_rows, bytes = kNoLimit;
  if (options_.max_ram_bytes != kOff) {
    const auto allowed = static_cast<size_t>(options_.max_ram_bytes);
    bytes = allowed - std::min(allowed, BookkeepingBytes());
    if (records == 0) records = kNoLimit;
  }
  ssd_->Settle(records, bytes);
}

void RowStore::Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t time) {
  if (!ledger_) return;
  CheckRam(0);
  ledger_->Advance(time);
  ledger_->Observe(keys, occurrences, n, admission_.weight());
  schedule_.is_behind = options_.eviction_threshold != kOff;
}

bool RowStore::Admits(Key key) const {
  return admission_.threshold() <= 0 || ledger_->CountOf(key) >= admission_.threshold();
}

void RowStore::SetAccessThreshold(int64_t threshold) {
  const int64_t before = admission_.threshold();
  admission_.Set(threshold);
  if (admission_.threshold() != before) FindHidden();
}

// Counts only grow, so no key is hidden later unless one is now.
void RowStore::FindHidden() {
  if (!options_.rec_sdk_admission) return;
  bool found = false;
  index_.ForEach([&](Key key, Location, bool) { found = found || !Admits(key); });
  admission_.set_hides(found);
}

void RowStore::Hide(const Key* keys, size_t n, Location* locations) const {
  if (!admission_.hides()) return;
  for (size_t i = 0; i < n; ++i) {
    if (locations[i] != kNowhere && !Admits(keys[i])) locations[i] = kNowhere;
  }
}

void RowStore::CountWith(std::shared_ptr<SharedCounts> shared) {
  if (ledger_ && options_.access_threshold != kOff) ledger_->Join(std::move(shared));
}

SwapPlan RowStore::Plan(const Key* keys, size_t n, int32_t* rows) {
  Settle();
  // A location in the cache is its row, so the common case needs no second array.
  auto* locations = reinterpret_cast<Location*>(rows);
  std::atomic<bool> any_miss{false};
  ParallelFor(n, kProbeGrain, [&](size_t begin, size_t end) {
    if (options_.max_increments > 0) {
      index_.FindAndMark(keys + begin, end - begin, locations + begin);
    } else {
      index_.Find(keys + begin, end - begin, locations + begin);
    }
    Hide(keys + begin, end - begin, locations + begin);
    if (!std::all_of(locations + begin, locations + end, [](Location at) { return InCache(at); }))
      any_miss = true;
  });
  const size_t searched = any_miss ? n : 0;
  std::vector<uint32_t> places(searched + 1);
  size_t misses = 0;
  for (size_t i = 0; i < searched; ++i) {
    places[misses] = static_cast<uint32_t>(i);
    misses += !InCache(locations[i]);
  }

  SwapPlan plan;
  plan.moves.reserve(misses);
  size_t new_keys = 0, rejected = 0;
  for (size_t miss = 0; miss < misses; ++miss) {
    const uint32_t i = places[miss];
    const Location source = std::exchange(locations[i], static_cast<Location>(kNoRow));
    if (keys[i] == kNoKey) continue;
    if (source == kNowhere && !Admits(keys[i])) {
      ++rejected;
      continue;
    }
    new_keys += source == kNowhere;
    places[plan.moves.size()] = i;
    plan.moves.push_back({keys[i], source, kNoRow, kNoKey});
  }
  const size_t moves = plan.moves.size();
  cache_.Touch(rows, n);
  CheckRoomFor(new_keys);
  if (moves > cache_.available()) {
    Fail(Code::kResourceExhausted, "The cache of table '", options_.name, "' has ",
         options_.cache_rows, " rows", options_.ranks > 1 ? " on this rank" : "",
         ", and this step needs ", options_.cache_rows - cache_.available() + moves,
         " for its distinct keys. Raise device_vocabulary_size, or use smaller batches.");
  }
  if (new_keys > 0)
    CheckRam(new_keys - std::min<size_t>(new_keys, options_.cache_rows - cache_.size()));

  std::vector<int32_t> taken(moves);
  cache_.Take(moves, taken.data());
  for (size_t i = 0; i < moves; ++i) {
    plan.moves[i].row = rows[places[i]] = taken[i];
    plan.moves[i].victim = cache_.occupant(taken[i]);
  }
  counters_.cache_hits += n - misses;
  counters_.rejected += rejected;
  return plan;
}

void RowStore::Cancel(const SwapPlan& plan) {
  for (const SwapPlan::Move& move : plan.moves) cache_.GiveBack(move.row);
}

// All of a swap that can fail. On a throw it is undone, and the plan is cancelled.
RowStore::Staging RowStore::Stage(const SwapPlan& plan) {
  const std::vector<SwapPlan::Move>& moves = plan.moves;
  Staging staging;
  std::vector<uint32_t> fresh_records;
  size_t indexed = 0;
  try {
    std::vector<Key> ssd_keys;
    std::vector<Location> ssd_locations;
    size_t homeless_victims = 0;
    staging.places.resize(moves.size());
    for (size_t i = 0; i < moves.size(); ++i) {
      homeless_victims += moves[i].victim != kNoKey && !InDdr(moves[i].source);
      if (!OnSsd(moves[i].source)) continue;
      staging.places[i].from_ssd = static_cast<uint32_t>(ssd_keys.size());
      ssd_keys.push_back(moves[i].key);
      ssd_locations.push_back(moves[i].source);
    }
    staging.from_ssd = ReadFromSsd(ssd_keys.data(), ssd_locations.data(), ssd_keys.size());
    ddr_.Allocate(homeless_victims, &fresh_records);
    for (; indexed < moves.size(); ++indexed) {
      if (indexed + kMovesAhead < moves.size() && moves[indexed + kMovesAhead].source == kNowhere) {
        index_.Prefetch(moves[indexed + kMovesAhead].key);
      }
      if (moves[indexed].source == kNowhere) index_.Insert(moves[indexed].key, moves[indexed].row);
    }
  } catch (...) {
    for (size_t i = 0; i < indexed; ++i) {
      if (moves[i].source == kNowhere) index_.Erase(moves[i].key);
    }
    for (uint32_t record : fresh_records) ddr_.Free(record);
    Cancel(plan);
    throw;
  }
  for (size_t i = 0, next = 0; i < moves.size(); ++i) {
    if (InDdr(moves[i].source)) {
      staging.places[i].record = moves[i].source - kDdrBase;
    } else if (moves[i].victim != kNoKey) {
      staging.places[i].record = fresh_records[next++];
    }
  }
  return staging;
}

// `address(i, plane)` is where move i's row, or one of its slots, comes from and goes to.
template <typename Address>
void RowStore::Exchange(const SwapPlan& plan, Address address) {
  const std::vector<SwapPlan::Move>& moves = plan.moves;
  const Staging staging = Stage(plan);
  const size_t dim = options_.dim, planes = options_.planes(), floats = options_.record_floats();

  const auto prefetch = [&](size_t i) {
    const SwapPlan::Move& move = moves[i];
    for (size_t p = 0; p < planes; ++p) PrefetchRow(address(i, p), dim);
    if (move.source != kNowhere) index_.Prefetch(move.key);
    if (move.victim != kNoKey) index_.Prefetch(move.victim);
    if (move.victim != kNoKey || InDdr(move.source)) {
      PrefetchRow(ddr_.data(staging.places[i].record), floats);
    }
  };
  const auto exchange = [&](size_t i, Initializer::Batch& new_rows) {
    const SwapPlan::Move& move = moves[i];
    const Staging::Place place = staging.places[i];
    for (size_t p = 0; p < planes; ++p) {
      float* cached = address(i, p);
      if (InDdr(move.source)) {
        float* stored = ddr_.data(place.record) + p * dim;
        ForEachColumn(dim, [&](size_t c) { std::swap(cached[c], stored[c]); });
        continue;
      }
      if (move.victim != kNoKey) CopyRow(ddr_.data(place.record) + p * dim, cached, dim);
      if (OnSsd(move.source)) {
        CopyRow(cached, &staging.from_ssd[place.from_ssd * floats + p * dim], dim);
      } else if (p == 0) {
        new_rows.Add(move.key, cached);
      } else {
        const float value = options_.slots[p - 1].initial_value;
        ForEachColumn(dim, [&](size_t c) { cached[c] = value; });
      }
    }
    cache_.Assign(move.row, move.key);
    if (move.source != kNowhere) index_.Set(move.key, move.row);
    if (move.victim != kNoKey) {
      index_.Set(move.victim, kDdrBase + place.record);
      ddr_.SetKey(place.record, move.victim);
    }
  };
  ParallelFor(moves.size(), GrainOfRows(2 * floats), [&](size_t begin, size_t end) {
    Initializer::Batch new_rows(initializer_);
    for (size_t i = begin; i < end; ++i) {
      if (i + kMovesAhead < end) prefetch(i + kMovesAhead);
      exchange(i, new_rows);
    }
  });

  for (const SwapPlan::Move& move : moves) {
    if (InDdr(move.source) & (move.victim == kNoKey)) ddr_.Free(move.source - kDdrBase);
    if (OnSsd(move.source)) ssd_->Free(move.source);
    counters_.ddr_hits += InDdr(move.source);
    counters_.ssd_hits += OnSsd(move.source);
    counters_.admitted += move.source == kNowhere;
    counters_.swapped_out += move.victim != kNoKey;
  }
}

void RowStore::Swap(const SwapPlan& plan) {
  const size_t dim = options_.dim;
  Exchange(plan,
           [&](size_t i, size_t plane) { return planes_.data[plane] + plan.moves[i].row * dim; });
}

void RowStore::SwapPacked(const SwapPlan& plan, float* records) {
  const size_t dim = options_.dim, floats = options_.record_floats();
  Exchange(plan, [=](size_t i, size_t plane) { return records + i * floats + plane * dim; });
}

void RowStore::TakeBack(const SwapPlan& plan, const float* records) {
  const size_t floats = options_.record_floats();
  std::vector<uint32_t> homes;
  ddr_.Allocate(plan.moves.size(), &homes);
  for (size_t i = 0; i < homes.size(); ++i) {
    const SwapPlan::Move& move = plan.moves[i];
    CopyRow(ddr_.data(homes[i]), records + i * floats, floats);
    ddr_.SetKey(homes[i], move.key);
    index_.Set(move.key, kDdrBase + homes[i]);
    cache_.Free(move.row);
  }
}

void RowStore::Remove(Key key, Location location) {
  if (InCache(location)) {
    cache_.Free(static_cast<int32_t>(location));
  } else if (InDdr(location)) {
    ddr_.Free(location - kDdrBase);
  } else {
    ssd_->Free(location);
  }
  index_.Erase(key);
}

size_t RowStore::Evict() {
  schedule_.waits = false;
  if (options_.eviction_threshold == kOff) return 0;
  const std::vector<Key> keys = ledger_->OlderThan(options_.eviction_threshold);
  if (options_.max_increments > 0) removed_.insert(removed_.end(), keys.begin(), keys.end());
  const size_t before = size();
  for (Key key : keys) {
    const Location location = index_.Find(key);
    if (location != kNowhere) Remove(key, location);
    ledger_->Erase(key);
  }
  counters_.evicted += before - size();
  return before - size();
}

}  // namespace mxrec
