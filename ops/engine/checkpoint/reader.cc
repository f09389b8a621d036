#include "engine/checkpoint/reader.h"

#include <algorithm>

#include "engine/base/error.h"

namespace mxrec::checkpoint {
namespace {

// False if it was there.
bool Add(KeyIndex& set, Key key) {
  if (set.Find(key) != kNowhere) return false;
  set.Insert(key, 0);
  return true;
}

}  // namespace

Partition Partition::Of(const TableConfig& config) {
  if (config.replicated) return {};
  return {static_cast<uint32_t>(config.rank), static_cast<uint32_t>(config.ranks)};
}

std::vector<Shard> Partition::Among(const Manifest& manifest) const {
  // OwnerOf cuts one range of hashes into equal parts, however many.
  std::vector<Shard> shards;
  const uint64_t count = manifest.shard_count;
  for (const Shard& shard : manifest.shards) {
    const uint64_t number = shard.number;
    if (number * ranks < (rank + 1) * count && rank * count < (number + 1) * ranks) {
      shards.push_back(shard);
    }
  }
  return shards;
}

TableReader::TableReader(Folder folder, Manifest manifest, Partition partition, Caching caching)
    : folder_(std::move(folder)),
      manifest_(std::move(manifest)),
      partition_(partition),
      caching_(caching),
      shards_(partition.Among(manifest_)) {}

int64_t TableReader::clock() const {
  int64_t clock = kNoTime;
  for (const Shard& shard : shards_) clock = std::max(clock, shard.clock);
  return clock;
}

bool TableReader::SkipFilesOf(const Manifest& earlier) {
  if (!manifest_.HasSchemaOf(earlier)) return false;
  std::vector<Shard> later;
  for (Shard shard : shards_) {
    const std::vector<Segment>& skipped = earlier.shards.at(shard.number).segments;
    const auto [missing, first] =
        std::mismatch(skipped.begin(), skipped.end(), shard.segments.begin(), shard.segments.end(),
                      [](const Segment& a, const Segment& b) {
                        return a.id == b.id && a.checksum == b.checksum;
                      });
    if (missing != skipped.end()) return false;
    shard.segments.erase(shard.segments.begin(), first);
    if (!shard.segments.empty()) later.push_back(std::move(shard));
  }
  shards_ = std::move(later);
  return skips_files_ = true;
}

const Block* TableReader::Next() {
  while (segment_ || OpenNextSegment()) {
    if (!segment_->Next(&block_)) {
      FinishSegment();
    } else if (block_.kind == BlockKind::kRemovals) {
      removals_.insert(removals_.end(), block_.keys.begin(), block_.keys.end());
    } else {
      Filter();
      return &block_;
    }
  }
  return nullptr;
}

bool TableReader::OpenNextSegment() {
  if (shard_ == shards_.size()) return false;
  const std::vector<Segment>& segments = shards_[shard_].segments;
  if (opened_ == 0 && segments.size() > 1) settled_.emplace();
  segment_.emplace(folder_, manifest_, segments[segments.size() - 1 - opened_], caching_);
  ++opened_;
  return true;
}

void TableReader::FinishSegment() {
  const Shard& shard = shards_[shard_];
  if (opened_ < shard.segments.size()) {
    for (Key key : removals_) {
      Add(settled_->records, key);
      Add(settled_->history, key);
    }
  } else {
    if (!skips_files_ && live_ != shard.keys) {
      Fail(Code::kDataLoss, "'", file()->path(), "' and its increments hold ", live_,
           " keys, and checkpoint '", folder_.prefix(), "' lists ", shard.keys,
           ". Use another checkpoint.");
    }
    ++shard_;
    opened_ = live_ = 0;
    settled_.reset();
  }
  if (skips_files_) removed_.insert(removed_.end(), removals_.begin(), removals_.end());
  removals_.clear();
  finished_bytes_ += segment_->position();
  segment_.reset();
}

bool TableReader::IsLive(Key key, KeyIndex Settled::* kind) {
  if (!settled_) return true;
  KeyIndex& settled = (*settled_).*kind;
  const bool is_oldest = opened_ == shards_[shard_].segments.size();
  return is_oldest ? settled.Find(key) == kNowhere : Add(settled, key);
}

void TableReader::Filter() {
  for (Key& key : block_.keys) {
    const bool is_live = IsLive(key, &Settled::records);
    live_ += is_live;
    if (!is_live || !partition_.Owns(key)) key = kNoKey;
  }
  for (KeyHistory& entry : block_.history) {
    if (!partition_.Owns(entry.key) || !IsLive(entry.key, &Settled::history)) entry.key = kNoKey;
  }
}

void TableReader::RejectRepeatedKey() const {
  Fail(Code::kDataLoss, "'", file()->path(),
       "' is damaged: it holds a key that the table already has. Use another checkpoint.");
}

void Verify(const Folder& folder, const Manifest& manifest,
            const std::function<void(uint64_t)>& progress) {
  TableReader reader(folder, manifest, {}, Caching::kDirect);
  uint64_t reported = 0;
  for (bool more = true; more;) {
    more = reader.Next() != nullptr;
    const uint64_t read = reader.bytes_read();
    if (read > reported) progress(read - std::exchange(reported, read));
  }
}

}  // namespace mxrec::checkpoint
