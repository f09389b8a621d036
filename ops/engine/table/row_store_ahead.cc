// Planning ahead of a step, and making that swap later. Plan itself is in row_store.cc.

#include <algorithm>
#include <utility>

#include "engine/base/parallel.h"
#include "engine/math/vector.h"
#include "engine/table/row_store.h"

namespace mxrec {

Rehearsal RowStore::Rehearse(const Key* keys, const int32_t* uncounted, size_t n, bool unpins,
                             int32_t* rows) {
  if (key_stats_) CheckRam(0);
  const Counters before = counters_;
  cache_.BeginRehearsal();
  Rehearsal rehearsal{{}, 0, 0, admission_.threshold(), admission_.weight(), admission_.hides()};
  try {
    if (unpins) UnpinAll();
    rehearsal.plan = Plan(keys, n, rows, uncounted);
  } catch (...) {
    Forget();
    counters_ = before;
    throw;
  }
  rehearsal.cache_hits = counters_.cache_hits - before.cache_hits;
  rehearsal.rejected = counters_.rejected - before.rejected;
  counters_ = before;
  return rehearsal;
}

void RowStore::ReadIncoming(const SwapPlan& plan, std::byte* records) {
  const std::vector<SwapPlan::Move>& moves = plan.moves;
  const RecordLayout& layout = config_.layout;
  const size_t bytes = layout.record_bytes();
  std::vector<Key> keys(moves.size());
  std::vector<Location> sources(moves.size());
  for (size_t i = 0; i < moves.size(); ++i) {
    keys[i] = moves[i].key;
    sources[i] = moves[i].source;
  }
  CopyOut(keys.data(), sources.data(), moves.size(), layout.size(), false, records);
  ParallelFor(moves.size(), GrainOfBytes(bytes), [&](size_t begin, size_t end) {
    Initializer::Filler new_rows(initializer_);
    for (size_t i = begin; i < end; ++i) {
      if (sources[i] != kNowhere) continue;
      CopyRow(records + i * bytes, layout.initial_record(), bytes);
      new_rows.Add(keys[i], records + i * bytes);
    }
  });
}

bool RowStore::HasAdmissionOf(const Rehearsal& rehearsal) const {
  return rehearsal.threshold == admission_.threshold() && rehearsal.weight == admission_.weight() &&
         rehearsal.hides == admission_.hides();
}

bool RowStore::AdmitsTheSame(const Rehearsal& rehearsal, const Key* keys, const int32_t* uncounted,
                             size_t n, const int32_t* rows) const {
  if (admission_.threshold() <= 0) return true;
  auto move = rehearsal.plan.moves.begin();  // They are in the order of the keys.
  for (size_t i = 0; i < n; ++i) {
    const bool moves = move != rehearsal.plan.moves.end() && move->key == keys[i];
    const bool is_new = moves && (move++)->source == kNowhere;
    const bool is_judged = keys[i] != kNoKey && (rehearsal.hides || is_new || rows[i] == kNoRow);
    if (is_judged && Admits(keys[i], uncounted, i) != (rows[i] != kNoRow)) return false;
  }
  return true;
}

void RowStore::Perform(const Rehearsal& rehearsal, const std::byte* victims,
                       const std::byte* incoming) {
  constexpr size_t kAhead = 8;
  const std::vector<SwapPlan::Move>& moves = rehearsal.plan.moves;
  const RecordLayout& layout = config_.layout;
  const size_t bytes = layout.record_bytes();
  std::vector<uint32_t> victim_numbers(moves.size());
  for (size_t i = 0, next = 0; i < moves.size(); next += moves[i++].victim != kNoKey) {
    victim_numbers[i] = static_cast<uint32_t>(next);
  }
  const Staging staging = Stage(rehearsal.plan);

  const auto prefetch = [&](size_t i) {
    if (moves[i].source != kNowhere) index_.Prefetch(moves[i].key);
    if (moves[i].victim == kNoKey) return;
    index_.Prefetch(moves[i].victim);
    PrefetchRow(ddr_.data(staging.sources[i].record), bytes);
  };
  const auto perform = [&](size_t i) {
    const SwapPlan::Move move = moves[i];
    const auto cached = [&](size_t f) { return buffers_.fields[f] + move.row * layout[f].bytes(); };
    if (move.victim != kNoKey) {
      const uint32_t record = staging.sources[i].record;
      if (victims != nullptr)
        CopyRow(ddr_.data(record), victims + victim_numbers[i] * bytes, bytes);
      for (size_t f = 0; victims == nullptr && f < layout.size(); ++f) {
        CopyRow(ddr_.data(record) + layout[f].offset, cached(f), layout[f].bytes());
      }
      index_.Set(move.victim, kDdrBase + record);
      ddr_.SetKey(record, move.victim);
    }
    for (size_t f = 0; incoming != nullptr && f < layout.size(); ++f) {
      CopyRow(cached(f), incoming + i * bytes + layout[f].offset, layout[f].bytes());
    }
    cache_.Assign(move.row, move.key);
    if (move.source != kNowhere) index_.Set(move.key, move.row);
  };
  ParallelFor(moves.size(), GrainOfBytes(2 * bytes), [&](size_t begin, size_t end) {
    for (size_t i = begin; i < end; ++i) {
      if (i + kAhead < end) prefetch(i + kAhead);
      perform(i);
    }
  });
  cache_.EndRehearsal(true);
  is_touched_ = true;
  counters_.cache_hits += rehearsal.cache_hits;
  counters_.rejected += rehearsal.rejected;
  FitCache(rehearsal.cache_hits + moves.size());
  Retire(rehearsal.plan);
}

}  // namespace mxrec
