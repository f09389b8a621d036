#pragma once

#include <memory>
#include <vector>

#include "engine/math/expand.h"
#include "engine/math/initializer.h"
#include "engine/ssd/ssd_tier.h"
#include "engine/table/admission.h"
#include "engine/table/cache_policy.h"
#include "engine/table/config.h"
#include "engine/table/ddr_tier.h"
#include "engine/table/key_index.h"
#include "engine/table/key_stats.h"
#include "engine/table/key_strings.h"
#include "engine/table/rows.h"
#include "engine/table/schedule.h"
#include "engine/table/stats.h"
#include "engine/table/step_rows.h"

namespace mxrec {

class WeightScan;

// The device cache as host code sees it: for each field of the layout, `cache_rows` of it.
struct CacheBuffers {
  std::vector<std::byte*> fields;
  std::shared_ptr<void> owner;  // Keeps them alive.
};

// The rows that must enter the cache before a step can run.
struct SwapPlan {
  struct Move {
    Key key;
    Location source;  // kNowhere for a new key.
    int32_t row;
    Key victim;  // The key that `row` holds now, or kNoKey.
  };
  std::vector<Move> moves;
};

// A step that is planned, and of which the table shows nothing yet. See RowStore::Rehearse.
struct Rehearsal {
  SwapPlan plan;
  int64_t cache_hits, rejected;
  int64_t threshold, weight;  // Those of Admission, at the time.
  bool hides;
};

// All that one table holds: its keys, their records across the tiers, and their history.
// Not thread-safe: Table has the lock. A call that throws leaves every key with its record.
class RowStore final : public Rows {
 public:
  // `config` outlives the store. New rows come from `seed`, not from the seed in `config`.
  RowStore(const TableConfig& config, uint64_t seed);

  const TableConfig& config() const { return config_; }
  size_t size() const override { return index_.size(); }
  uint64_t seed() const override { return seed_; }
  int64_t clock() const override { return key_stats_ ? key_stats_->clock().now() : kNoTime; }
  TableState state() const override;
  EvictionSchedule& schedule() { return schedule_; }
  Counters& counters() { return counters_; }
  Stats stats() const;

  // Says where host code finds the cached records. Read and ScanRecords need it if there are any.
  void Bind(CacheBuffers buffers) { buffers_ = std::move(buffers); }
  const CacheBuffers& buffers() const { return buffers_; }
  Matrix cached_weights() const {
    return {AsFloats(buffers_.fields[0]), static_cast<size_t>(config_.cache_rows),
            config_.layout.weights().width, config_.value_dtype()};
  }

  // Training. Keys are unique within a call. Rows stay pinned until the next UnpinAll.

  void UnpinAll();
  // The most keys that a Plan can take without growing the cache.
  size_t cache_rows() const { return cache_.rows(); }
  // Counts and stamps the keys, if the table keeps a history. `time` may be kNoTime.
  void Observe(const Key* keys, const int32_t* occurrences, size_t n, int64_t time);
  // Gives each key a cache row, or kNoRow for kNoKey and for keys below the threshold. No record
  // moves into the cache yet. Swap or Cancel must follow before the next Plan or Evict.
  // `uncounted` is for Rehearse.
  SwapPlan Plan(const Key* keys, size_t n, int32_t* rows, const int32_t* uncounted = nullptr);
  // Exchanges each move's record with its victim's, in the bound buffers. A throw cancels the plan.
  void Swap(const SwapPlan& plan);
  // The same for a cache that host code cannot reach. `records` has one for each move: it
  // comes with the victims' records, and leaves with the records to put in their rows.
  void SwapPacked(const SwapPlan& plan, std::byte* records);
  void Cancel(const SwapPlan& plan);
  // After a SwapPacked whose `records` may not have reached the cache: keeps them in DDR instead,
  // and frees their rows. No Plan or Evict may come in between.
  void TakeBack(const SwapPlan& plan, const std::byte* records);
  // Counts an update, and gives how it stores the weights of cached keys. Call it once for each.
  Rounding NextRounding();
  Rounding rounding() const;  // What that will give.
  // How many there have been. A checkpoint of 16-bit rows keeps it.
  int64_t updates() const { return updates_; }
  // A hint that these keys will be planned soon.
  void ReadAhead(const Key* keys, size_t n);

  int64_t access_threshold() const { return admission_.threshold(); }
  void SetAccessThreshold(int64_t threshold);
  void CountWith(std::shared_ptr<SharedCounts> shared);
  // Drops the keys that are older than the eviction threshold. Returns how many had a row.
  size_t Evict();

  // Planning ahead of a step that may never come. Until Perform or Forget, no record may move, and
  // no key may come or go.

  // What UnpinAll, if it `unpins`, Observe and Plan would give. It changes no key, count, stamp,
  // dirty bit or counter. `uncounted` are the keys' occurrences, or null if they are counted.
  Rehearsal Rehearse(const Key* keys, const int32_t* uncounted, size_t n, bool unpins,
                     int32_t* rows);
  // Fills `records` with the one that each move brings in.
  void ReadIncoming(const SwapPlan& plan, std::byte* records);
  // Whether the threshold stands as it did, and whether it would admit the same keys again.
  bool HasAdmissionOf(const Rehearsal& rehearsal) const;
  bool AdmitsTheSame(const Rehearsal& rehearsal, const Key* keys, const int32_t* uncounted,
                     size_t n, const int32_t* rows) const;
  // Whether another table can change its counts, without its lock.
  bool shares_counts() const { return key_stats_ && key_stats_->is_shared(); }
  // Observe, for a step that has been rehearsed: it is too late to refuse it for its RAM.
  void Count(const Key* keys, const int32_t* occurrences, size_t n, int64_t time);
  // Makes the swap. `victims` has their records in the order of the moves, or is null if the bound
  // buffers do. Those get `incoming`, unless it is null. After a throw it can be called again.
  void Perform(const Rehearsal& rehearsal, const std::byte* victims, const std::byte* incoming);
  void Forget() { cache_.EndRehearsal(false); }

  // In a table that evicts when it is full, makes room for those of `keys` that have no row. It
  // spares the others, and those of the current step. Plan does this for the observed keys.
  void MakeRoomFor(const Key* keys, size_t n);
  void StopSparingStep() { step_keys_.clear(); }

  // Strings. A table that keeps none ignores them. `words` are PackedStrings.

  // For the keys that have a row, and for those that get one in this step or the next.
  void OfferStrings(const int64_t* words, size_t n);
  // For the keys that have a row.
  void KeepStrings(const int64_t* words, size_t n);
  void KeepStrings(const Key* keys, const Strings& strings);
  Strings StringsOf(const Key* keys, size_t n) override;

  // Reading.

  void Read(const Key* keys, size_t n, std::byte* weights, bool* found) override;
  // As Read, but a cached key gives zeros, and its row in `cached_rows`; the others kNoRow.
  void ReadUncached(const Key* keys, size_t n, std::byte* weights, bool* found,
                    int32_t* cached_rows);
  // The places in `keys` of those that have a row.
  std::vector<uint32_t> PlacesOfHeld(const Key* keys, size_t n) const;
  void ScanRecords(Selection selection, const RecordSink& sink) override;
  void ScanHistory(Selection selection, const HistorySink& sink) override;

  // Between steps: see live.h. Keys are distinct, but for kNoKey, and `weights` has a row for each.

  // Throws if the tiers lack the room that AddAbsent and Overwrite would need for these keys.
  void CheckAssign(const Key* keys, size_t n, bool cache_on_host) const;
  // Adds all the keys that have no row, or on a throw none. Gives `keys`, with kNoKey for those.
  std::vector<Key> AddAbsent(const Key* keys, const std::byte* weights, size_t n);
  // Writes the rows of the keys that have one. A record on SSD or on a device moves to DDR for it.
  void Overwrite(const Key* keys, const std::byte* weights, size_t n, bool cache_on_host);
  // Raises their counts to a threshold that would hide their rows.
  void Unhide(const Key* keys, size_t n);
  // Drops their records and history. Keys may repeat. Returns how many had a row.
  size_t Erase(const Key* keys, size_t n);
  int32_t CacheRowOf(Key key) const {
    const Location location = index_.Find(key);
    return InCache(location) ? static_cast<int32_t>(location) : kNoRow;
  }
  // The rows that Read would find.
  void ScanWeights(WeightScan& scan);

  // Saving and restoring.

  // Keys dropped since MarkSaved, if saves are incremental. One that came back is also changed.
  const std::vector<Key>& removed_keys() const { return removed_; }
  // Whether a row may have been added, written or removed since MarkSaved, however it is saved.
  bool is_touched() const { return is_touched_; }
  void MarkSaved();
  void SetDirty(const Key* keys, size_t n);
  // Adds records to the host tiers, even in a table that has only a cache: they enter it on first
  // use. A key that is already there keeps its record. Returns how many were added.
  // In a table that evicts when it is full, MakeRoomFor must come before or after.
  size_t Load(const Key* keys, const std::byte* records, size_t n);
  // Replaces these keys' history. Does nothing in a table that keeps none.
  void LoadHistory(const KeyHistory* entries, size_t n, int64_t clock);
  // Follows the last of those two. `states` are the saved shards', or none for a warm start.
  void FinishLoad(const std::vector<TableState>& states);
  // For loaded stamps that are of another kind of clock. Every key gets the next time.
  void ForgetStamps();

 private:
  // What a swap needs beyond its plan.
  struct Staging {
    struct Source {
      uint32_t record;    // In DDR: where the key is, or else where its victim goes.
      uint32_t from_ssd;  // The key's record in `from_ssd`.
    };
    std::vector<Source> sources;
    std::vector<std::byte> from_ssd;
  };

  Staging Stage(const SwapPlan& plan);
  void Retire(const SwapPlan& plan);
  template <typename Address>
  void Exchange(const SwapPlan& plan, Address address);
  std::vector<std::byte> ReadFromSsd(const Key* keys, const Location* locations, size_t n);
  void CopyOut(const Key* keys, const Location* locations, size_t n, size_t fields, bool with_cache,
               std::byte* out);
  void CheckRoomFor(size_t new_keys) const;
  void CheckRam(size_t more_ddr_records) const;
  void Settle();
  void Remove(Key key, Location location);
  size_t Drop(const std::vector<Key>& keys);
  void MakeRoomForObserved();
  std::vector<Key> CheckedSpared(size_t new_keys, const std::vector<Key>& in_use) const;
  void MakeRoom(size_t new_keys, const std::vector<Key>& in_use);
  void KeepString(Key key, std::string_view text);
  void TakeOfferedStrings();
  void FitCache(size_t step_keys);
  bool Admits(Key key, const int32_t* uncounted = nullptr, size_t index = 0) const;
  void FindHidden();
  void Hide(const Key* keys, size_t n, Location* locations,
            const int32_t* uncounted = nullptr) const;
  size_t BookkeepingBytes() const;
  void RequireBuffers() const;

  const TableConfig& config_;
  uint64_t seed_;
  Initializer initializer_;
  Admission admission_;
  EvictionSchedule schedule_;
  KeyIndex index_;
  CachePolicy cache_;
  DdrTier ddr_;
  std::unique_ptr<SsdTier> ssd_;
  std::unique_ptr<KeyStats> key_stats_;
  std::unique_ptr<KeyStrings> strings_;
  StepRows step_rows_;
  // If it evicts when full: the keys that no Plan has made room for yet, and the step's others.
  std::vector<Key> observed_, step_keys_;
  CacheBuffers buffers_;
  std::vector<Key> removed_;
  bool is_touched_ = false;
  int64_t updates_ = 0;
  Counters counters_;
};

}  // namespace mxrec
