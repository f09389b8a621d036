#include "engine/ssd/segment_log.h"

#include <sys/resource.h>

#include <atomic>

#include "engine/ssd/scratch_file.h"

namespace mxrec {
namespace {

// A table that only grows leaves a trail of ever smaller segments, which compaction merges.
constexpr size_t kMostSegments = 32, kFewestSegments = 3;
// Tables take this share of the limit on open files. Small ones gain little from many files, and
// keep to the usual limit even where it is higher.
constexpr size_t kShareOfOpenFiles = 4, kUsualOpenFiles = 1024;
constexpr size_t kSmallTableBytes = size_t{256} << 20;
constexpr size_t kLeastSegmentBytes = size_t{16} << 10;
constexpr size_t kBlocksPerSegment = 4;
constexpr size_t kMostBlockBytes = kHugePageBytes;
constexpr size_t kLeastBlockRecords = 16;  // Bounds the padding at a block's end.
constexpr size_t kWritesInFlight = 4;
constexpr uint64_t kSegmentsAfterFailure = 8;  // For so many, a directory that failed is avoided.

std::atomic<size_t> live_logs{0};

struct Gap {
  Location base;
  uint32_t size;
};

// The first run of `wanted` unused locations, or else the longest run.
Gap FindGap(const SegmentLog::Segments& segments, size_t wanted) {
  Gap best{kSsdBase, 0};
  Location from = kSsdBase;
  for (size_t i = 0; best.size < wanted; ++i) {
    const Location to = i < segments.size() ? segments[i]->base : kNowhere;
    if (to - from > best.size) best = {from, to - from};
    if (i == segments.size()) break;
    from = to + segments[i]->capacity;
  }
  return {best.base, static_cast<uint32_t>(std::min<size_t>(best.size, wanted))};
}

auto FirstAfter(const SegmentLog::Segments& segments, Location location) {
  return std::upper_bound(
      segments.begin(), segments.end(), location,
      [](Location value, const auto& segment) { return value < segment->base; });
}

}  // namespace

SegmentLog::SegmentLog(const TableConfig& config)
    : config_(config),
      system_(FileSystem::OrReal(config.file_system)),
      format_(config.layout.record_bytes()),
      next_directory_(config.rank),
      avoided_until_(config.ssd_directories.size()) {
  for (const std::string& directory : config.ssd_directories) {
    PrepareScratchDirectory(system_, directory);
  }
  ++live_logs;
}

SegmentLog::~SegmentLog() { --live_logs; }

size_t SegmentLog::most_segments() const {
  rlimit limit{kUsualOpenFiles, kUsualOpenFiles};
  getrlimit(RLIMIT_NOFILE, &limit);
  size_t files = limit.rlim_cur;
  if (live_ * format_.bytes() < kSmallTableBytes) files = std::min(files, kUsualOpenFiles);
  return std::clamp(files / kShareOfOpenFiles / live_logs, kFewestSegments, kMostSegments);
}

uint64_t SegmentLog::file_bytes() const {
  uint64_t bytes = 0;
  for (const auto& segment : segments_) bytes += segment->BytesFor(segment->appended);
  return bytes;
}

// They take turns. If all have failed lately, it is the one that failed first.
size_t SegmentLog::ChooseDirectory() {
  for (size_t i = 0; i < avoided_until_.size(); ++i) {
    const size_t directory = next_directory_++ % avoided_until_.size();
    if (avoided_until_[directory] < serials_) return directory;
  }
  return std::min_element(avoided_until_.begin(), avoided_until_.end()) - avoided_until_.begin();
}

std::shared_ptr<Segment> SegmentLog::NewSegment() {
  const size_t record = format_.bytes();
  // A segment is a fraction of the live data, as a rule an eighth. So a small table has small
  // files, a large one has few, and no one segment holds much of the garbage.
  const size_t parts = (most_segments() + 3) / 4;
  const size_t bytes = std::max((live_ + expected_) * record / parts, kLeastSegmentBytes);
  const size_t block = RoundUp(std::max(std::min(bytes / kBlocksPerSegment, kMostBlockBytes),
                                        sizeof(BlockHeader) + kLeastBlockRecords * record),
                               kDirectAlignment);
  auto segment = std::make_shared<Segment>();
  segment->record_bytes = record;
  segment->block_bytes = block;
  segment->block_records = (block - sizeof(BlockHeader)) / record;
  const Gap gap = FindGap(segments_, (bytes + block - 1) / block * segment->block_records);
  if (gap.size == 0) {
    Fail(Code::kResourceExhausted, "An SSD tier has at most ", kMaxSsdRecords,
         " records on one rank, dead ones included. Use more ranks, or evict keys.");
  }
  segment->base = gap.base;
  segment->capacity = gap.size;
  segment->live_bits.resize((size_t{gap.size} + 63) / 64);
  segment->serial = serials_++;
  segment->directory = ChooseDirectory();
  avoided_until_[segment->directory] = serials_ + kSegmentsAfterFailure;
  segment->file =
      CreateScratchFile(system_, config_.ssd_directories[segment->directory], config_.name);
  avoided_until_[segment->directory] = 0;
  segments_.insert(FirstAfter(segments_, gap.base), segment);
  bitmap_bytes_ += segment->live_bits.size() * sizeof(uint64_t);
  return segment;
}

void SegmentLog::StartBlock() {
  if (open_.buffer) Submit();
  Collect(/*wait=*/false);
  while (writes_.size() > kWritesInFlight) CollectOldest();
  if (!open_.segment || open_.segment->appended == open_.segment->capacity) {
    open_.segment = NewSegment();
  }
  const Segment& segment = *open_.segment;
  open_.buffer = buffers_.Take(segment.block_bytes);
  open_.first = open_.end = segment.appended;
  open_limit_ = std::min(segment.appended + segment.block_records, segment.capacity);
}

Location SegmentLog::Add(char** stored) {
  if (!open_.buffer || open_.end == open_limit_) StartBlock();
  Segment& segment = *open_.segment;
  const uint32_t slot = open_.end++;
  segment.live_bits[slot / 64] |= uint64_t{1} << slot % 64;
  ++segment.appended;
  ++segment.live;
  ++appended_;
  ++live_;
  expected_ -= expected_ > 0;
  *stored = open_.stored(slot);
  return segment.base + slot;
}

void SegmentLog::Submit() {
  BlockHeader header;
  header.record_words = format_.record_bytes() / 4;
  header.block_bytes = open_.segment->block_bytes;
  header.records = open_.end - open_.first;
  char* start = open_.buffer->as<char>();
  std::memcpy(start, &header, sizeof header);
  std::fill(open_.stored(open_.end), start + open_.bytes(), 0);
  // If noting the job fails, the block stays open and is written again: the same bytes.
  std::shared_ptr<Job> job =
      writer_.Post([file = open_.segment->file, buffer = open_.buffer, offset = open_.offset(),
                    bytes = open_.bytes()] { file->Write(offset, buffer->as<char>(), bytes); });
  open_limit_ = open_.end;
  writes_.push_back({open_, std::move(job)});
  open_.buffer = nullptr;
}

void SegmentLog::Seal() {
  if (open_.buffer) Submit();
  open_.segment = nullptr;
}

void SegmentLog::CollectOldest() {
  if (const std::optional<Error>& error = writes_.front().job->Wait()) throw *error;
  Block block = std::move(writes_.front().block);
  writes_.pop_front();
  block.segment->written = block.end;
  bytes_written_ += block.bytes();
  buffers_.Give(std::move(block.buffer));
}

void SegmentLog::Collect(bool wait) {
  while (!writes_.empty() && (wait || writes_.front().job->done())) CollectOldest();
}

void SegmentLog::TakeBackUnwritten(const std::function<void()>& rescue) {
  for (const Write& write : writes_) {
    if (!write.job->Wait()) continue;
    avoided_until_[write.block.segment->directory] = serials_ + kSegmentsAfterFailure;
  }
  rescue();
  writes_.clear();
  open_ = {};
  for (const auto& segment : segments_) {
    if (segment->appended == segment->written) continue;
    appended_ -= segment->appended - segment->written;
    segment->appended = segment->written;
    try {
      segment->file->Truncate(segment->BytesFor(segment->written));
    } catch (const Error&) {
      // What lies beyond `written` is never read, and goes with the file.
    }
  }
}

Segment& SegmentLog::SegmentOf(Location location) const {
  return **(FirstAfter(segments_, location) - 1);
}

void SegmentLog::Free(Location location) {
  Segment& segment = SegmentOf(location);
  const uint32_t slot = location - segment.base;
  segment.live_bits[slot / 64] &= ~(uint64_t{1} << slot % 64);
  --segment.live;
  --live_;
}

const char* SegmentLog::Unwritten(const Segment& segment, uint32_t slot) const {
  for (const Write& write : writes_) {
    const Block& block = write.block;
    if (block.segment.get() == &segment && slot < block.end) return block.stored(slot);
  }
  return open_.stored(slot);
}

void SegmentLog::ForEachUnwritten(const std::function<void(const Block&)>& visit) const {
  for (const Write& write : writes_) visit(write.block);
  if (open_.buffer) visit(open_);
}

void SegmentLog::RetireEmpty(Worker& worker) {
  for (size_t i = segments_.size(); i-- > 0;) {
    const std::shared_ptr<Segment> segment = segments_[i];
    if (segment->live > 0 || segment->written < segment->appended || IsOpen(*segment)) continue;
    appended_ -= segment->appended;
    bitmap_bytes_ -= segment->live_bits.size() * sizeof(uint64_t);
    segments_.erase(segments_.begin() + i);
    worker.Post([file = std::move(segment->file)] {});
  }
}

}  // namespace mxrec
