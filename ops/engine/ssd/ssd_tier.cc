#include "engine/ssd/ssd_tier.h"

#include <utility>

#include "engine/ssd/compactor.h"
#include "engine/ssd/read_ahead.h"
#include "engine/ssd/spiller.h"

namespace mxrec {
namespace {

constexpr size_t kScanBatchBytes = size_t{256} << 10;  // Stays in the processor's cache.

// Runs `action`, and says in its errors whose files these are.
template <typename Action>
auto ForTable(const TableConfig& config, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    // To a restore, kNotFound would mean that the checkpoint lacks something.
    const Code code = error.code() == Code::kNotFound ? Code::kFailedPrecondition : error.code();
    Fail(code, "Table '", config.name, "' cannot use its SSD tier (ssd_data_path). ", error.what());
  }
}

class LogTier final : public SsdTier {
 public:
  LogTier(const TableConfig& config, KeyIndex* index, DdrTier* ddr)
      : config_(config),
        index_(*index),
        ddr_(*ddr),
        log_(config),
        spiller_(&log_, index, ddr),
        compactor_(&log_, index, &block_worker_, &block_buffers_),
        reads_(&FileSystem::OrReal(config.file_system), &log_) {}

  size_t size() const override { return log_.live(); }
  size_t ram_bytes() const override { return log_.ram_bytes(); }
  bool DdrIsFull() const override { return ddr_.size() >= spiller_.limit(); }
  void Free(Location location) override { log_.Free(location); }

  void AddStats(Stats* stats) const override {
    stats->insert(stats->end(), {{"ssd_bytes", log_.file_bytes()},
                                 {"ssd_files", log_.segments().size()},
                                 {"ssd_written_bytes", log_.bytes_written()},
                                 {"ssd_reads", reads_.disk_reads()},
                                 {"ssd_read_ahead_hits", reads_.hits()},
                                 {"ssd_compacted", compactor_.moved()},
                                 {"ssd_errors", write_errors_ + compactor_.errors()}});
  }

  void Settle(size_t max_ddr_records, size_t max_ddr_bytes) override {
    spiller_.SetLimits(max_ddr_records, max_ddr_bytes);
    const int64_t before = spiller_.spilled();
    const auto spill = [&] {
      Writing([&] {
        log_.Collect(/*wait=*/false);
        spiller_.Spill();
        if (failing_) Confirm();
      });
    };
    spill();
    try {
      compactor_.Advance(spiller_.spilled() - before);
    } catch (const Error&) {
      Recover();
      spill();
    }
  }

  void Insert(Key key, const std::byte* record) override {
    Location location;
    char* stored;
    Writing([&] {
      if (failing_) {
        spiller_.Spill();
        Confirm();
      }
      location = log_.Add(&stored);
    });
    log_.format().Pack(key, record, stored);
    try {
      index_.Insert(key, location);
    } catch (...) {
      log_.Free(location);
      throw;
    }
  }

  void Read(const Key* keys, const Location* locations, size_t n, std::byte* records) override {
    ForTable(config_, [&] { reads_.Read(ReadsFor(keys, locations, n, records)); });
  }

  void ReadAhead(const Key* keys, const Location* locations, size_t n) override {
    try {
      reads_.Hint(ReadsFor(keys, locations, n, nullptr));
    } catch (const std::exception&) {
      // Read does without.
    }
  }

  void Scan(const RecordSink& sink) override {
    const RecordFormat& format = log_.format();
    const size_t batch = std::min(1 + kScanBatchBytes / format.bytes(), size());
    std::vector<Key> keys(batch);
    std::vector<std::byte> records(batch * format.record_bytes());
    size_t held = 0;
    const auto emit = [&](const Block& block) {
      const Segment& segment = *block.segment;
      block.ForEachLive([&](uint32_t slot, const char* stored) {
        if (!format.IsWhole(stored)) {
          ForTable(config_, [&] { FailDamaged(segment.file->path(), segment.Offset(slot)); });
        }
        keys[held] = RecordFormat::KeyOf(stored);
        format.Unpack(stored, &records[held * format.record_bytes()]);
        if (++held == batch) sink(keys.data(), records.data(), std::exchange(held, 0));
      });
    };
    BlockReader reader(log_.segments(), &block_worker_, &block_buffers_);
    log_.ForEachUnwritten(emit);
    while (const Block* block = ForTable(config_, [&] { return reader.Next(); })) emit(*block);
    if (held > 0) sink(keys.data(), records.data(), held);
  }

 private:
  // Runs `action`, which adds to the log. Each failure ends the segment, so the next attempt goes
  // to the next directory. When all have failed, it throws.
  template <typename Action>
  void Writing(Action action) {
    ForTable(config_, [&] {
      for (size_t attempt = 0;; ++attempt) {
        try {
          return action();
        } catch (const Error&) {
          Recover();
          if (attempt == config_.ssd_directories.size()) throw;
        }
      }
    });
  }

  void Recover() {
    ++write_errors_;
    failing_ = true;
    log_.TakeBackUnwritten([&] { spiller_.Rescue(); });
    written_at_failure_ = log_.bytes_written();
    log_.RetireEmpty(block_worker_);
  }

  // After a failure, writes are waited for until one succeeds. Otherwise every other step would
  // get through on a full disk, and DDR would grow without end.
  void Confirm() {
    log_.Collect(/*wait=*/true);
    failing_ = log_.bytes_written() == written_at_failure_;
  }

  // The sorted reads for the records that are on disk. The others it copies to `records` at once,
  // unless that is null.
  std::vector<RecordRead> ReadsFor(const Key* keys, const Location* locations, size_t n,
                                   std::byte* records) const {
    std::vector<RecordRead> reads;
    reads.reserve(n);
    for (size_t i = 0; i < n; ++i) {
      const Segment& segment = log_.SegmentOf(locations[i]);
      const uint32_t slot = locations[i] - segment.base;
      std::byte* record = records != nullptr ? records + i * log_.format().record_bytes() : nullptr;
      if (slot < segment.written) {
        reads.push_back(
            {segment.serial, segment.Offset(slot), segment.file.get(), keys[i], record});
      } else if (record != nullptr) {
        log_.format().Unpack(log_.Unwritten(segment, slot), record);
      }
    }
    std::sort(reads.begin(), reads.end());
    return reads;
  }

  const TableConfig& config_;
  KeyIndex& index_;
  DdrTier& ddr_;
  SegmentLog log_;
  Worker block_worker_{"mxrec-ssd-scan"};
  BufferPool block_buffers_;
  Spiller spiller_;
  Compactor compactor_;
  ReadAheadBuffer reads_;
  bool failing_ = false;
  int64_t written_at_failure_ = 0;
  int64_t write_errors_ = 0;
};

}  // namespace

std::unique_ptr<SsdTier> SsdTier::Open(const TableConfig& config, KeyIndex* index, DdrTier* ddr) {
  return ForTable(config, [&] { return std::make_unique<LogTier>(config, index, ddr); });
}

}  // namespace mxrec
