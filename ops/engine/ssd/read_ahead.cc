#include "engine/ssd/read_ahead.h"

#include <algorithm>
#include <map>

namespace mxrec {
namespace {

constexpr size_t kMostRecordBytes = size_t{32} << 20;
constexpr size_t kMostHints = (size_t{16} << 20) / sizeof(RecordRead);
constexpr size_t kMostBatches = 32;
// A batch that this many reads have passed by was prefetched, and then never trained on.
constexpr int kMostAge = 64;

}  // namespace

// Moves out of `reads` those that `batch` has.
std::vector<ReadAheadBuffer::Match> ReadAheadBuffer::TakeMatches(const Batch& batch,
                                                                 std::vector<RecordRead>* reads) {
  std::vector<Match> matches;
  auto held = batch.reads.begin();
  size_t kept = 0;
  for (const RecordRead& read : *reads) {
    while (held != batch.reads.end() && *held < read) ++held;
    if (held != batch.reads.end() && !(read < *held)) {
      matches.push_back({read, held->record});
    } else {
      (*reads)[kept++] = read;
    }
  }
  reads->resize(kept);
  return matches;
}

void ReadAheadBuffer::Hint(std::vector<RecordRead> reads) {
  if (batches_.size() == kMostBatches) return;
  size_t room = kMostHints;
  for (const auto& earlier : batches_) {
    TakeMatches(*earlier, &reads);
    room -= earlier->reads.size();
  }
  const size_t n = std::min({reads.size(), room, kMostRecordBytes / format_.bytes()});
  if (n == 0) return;
  auto batch = std::make_shared<Batch>();
  batch->reads.assign(reads.begin(), reads.begin() + n);
  batches_.push_back(std::move(batch));
  StartThoseThatFit();
}

void ReadAheadBuffer::StartThoseThatFit() {
  size_t bytes = 0;
  for (const auto& batch : batches_) {
    bytes += batch->reads.size() * format_.bytes();
    if (bytes > kMostRecordBytes) return;
    if (!batch->job) Start(batch);
  }
}

// A hint that waits keeps no file open, so some of its segments may be gone.
void ReadAheadBuffer::Start(const std::shared_ptr<Batch>& batch) {
  std::map<uint64_t, std::shared_ptr<File>> files;
  for (const auto& segment : log_.segments()) files[segment->serial] = segment->file;
  std::vector<RecordRead>& reads = batch->reads;
  const auto is_gone = [&](const RecordRead& read) { return files.count(read.serial) == 0; };
  reads.erase(std::remove_if(reads.begin(), reads.end(), is_gone), reads.end());
  batch->records.reset(new std::byte[reads.size() * format_.record_bytes()]);
  for (size_t i = 0; i < reads.size(); ++i)
    reads[i].record = &batch->records[i * format_.record_bytes()];
  batch->job = worker_.Post([this, batch, files = std::move(files)] {
    disk_reads_ += ReadRecords(system_, format_, batch->reads);
  });
}

void ReadAheadBuffer::Read(std::vector<RecordRead> reads) {
  std::vector<std::vector<Match>> matches;
  for (const auto& batch : batches_) matches.push_back(TakeMatches(*batch, &reads));
  disk_reads_ += ReadRecords(system_, format_, reads);

  reads.clear();
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i].empty()) continue;
    Batch& batch = *batches_[i];
    batch.used += matches[i].size();
    if (!batch.job || batch.job->Wait().has_value()) {
      for (const Match& match : matches[i]) reads.push_back(match.read);
      continue;
    }
    for (const Match& match : matches[i]) {
      std::copy_n(match.record, format_.record_bytes(), match.read.record);
    }
    hits_ += matches[i].size();
  }
  DropSpent();
  std::sort(reads.begin(), reads.end());
  disk_reads_ += ReadRecords(system_, format_, reads);
  StartThoseThatFit();
}

// Once half of a batch is used, its step has come: the rest has moved since the hint. The batches
// before it then age faster, as steps come nearly in order.
void ReadAheadBuffer::DropSpent() {
  int ageing = 1;
  for (size_t i = batches_.size(); i-- > 0;) {
    Batch& batch = *batches_[i];
    const bool spent = 2 * batch.used >= batch.reads.size();
    if (spent && batch.used > 0) ageing = kMostAge / 4;
    if (!spent && (batch.age += ageing) <= kMostAge) continue;
    if (batch.job) batch.job->Cancel();
    batches_.erase(batches_.begin() + i);
  }
}

}  // namespace mxrec
