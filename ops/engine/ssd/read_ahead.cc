#include "engine/ssd/read_ahead.h"

#include <algorithm>

namespace mxrec {
namespace {

constexpr size_t kMostBytes = size_t{32} << 20;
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

void ReadAheadBuffer::Hint(std::vector<RecordRead> reads,
                           std::vector<std::shared_ptr<File>> files) {
  if (batches_.size() == kMostBatches) return;
  for (const auto& earlier : batches_) TakeMatches(*earlier, &reads);
  const size_t room = kMostBytes / (format_.bytes() + sizeof(RecordRead)) - records_;
  const size_t n = std::min(reads.size(), room);
  if (n == 0) return;

  auto batch = std::make_shared<Batch>();
  batch->reads.assign(reads.begin(), reads.begin() + n);
  batch->records.reset(new float[n * format_.floats()]);
  for (size_t i = 0; i < n; ++i) batch->reads[i].record = &batch->records[i * format_.floats()];
  batch->job = worker_.Post([this, batch, files = std::move(files)] {
    disk_reads_ += ReadRecords(system_, format_, batch->reads);
  });
  batches_.push_back(std::move(batch));
  records_ += n;
}

void ReadAheadBuffer::Read(std::vector<RecordRead> reads) {
  std::vector<std::vector<Match>> matches;
  for (const auto& batch : batches_) matches.push_back(TakeMatches(*batch, &reads));
  disk_reads_ += ReadRecords(system_, format_, reads);

  reads.clear();
  for (size_t i = 0; i < matches.size(); ++i) {
    if (matches[i].empty()) continue;
    Batch& batch = *batches_[i];
    if (batch.job->Wait().has_value()) {
      batch.used = batch.reads.size();
      for (const Match& match : matches[i]) reads.push_back(match.read);
      continue;
    }
    for (const Match& match : matches[i]) {
      std::copy_n(match.record, format_.floats(), match.read.record);
    }
    batch.used += matches[i].size();
    hits_ += matches[i].size();
  }
  DropSpent();
  std::sort(reads.begin(), reads.end());
  disk_reads_ += ReadRecords(system_, format_, reads);
}

// Once half of a batch is used, its step has come: the rest has moved since the hint.
void ReadAheadBuffer::DropSpent() {
  for (size_t i = batches_.size(); i-- > 0;) {
    Batch& batch = *batches_[i];
    if (2 * batch.used < batch.reads.size() && ++batch.age <= kMostAge) continue;
    batch.job->Cancel();
    records_ -= batch.reads.size();
    batches_.erase(batches_.begin() + i);
  }
}

}  // namespace mxrec
