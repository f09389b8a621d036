#include "engine/checkpoint/rec_sdk/history.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "engine/checkpoint/rec_sdk/columns.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

constexpr size_t kMostHistories = 4096;
constexpr int64_t kMostCount = UINT32_MAX;

// A file of int64, read forwards. It can look back by kMostHistories.
class Words {
 public:
  explicit Words(const std::string& path) : file_(OpenFile(path)), size_(file_->Size() / 8) {}

  uint64_t size() const { return size_; }

  int64_t operator[](uint64_t index) {
    if (index < first_ || index - first_ >= window_.size()) {
      first_ = index - std::min<uint64_t>(index, kMostHistories + 3);
      window_.resize(std::min<uint64_t>(size_ - first_, 1 << 17));
      file_->Read(first_ * 8, window_.data(), window_.size() * 8);
    }
    return window_[index - first_];
  }

 private:
  std::unique_ptr<File> file_;
  uint64_t size_;
  uint64_t first_ = 0;
  std::vector<int64_t> window_;
};

uint64_t BitsBetween(int64_t a, int64_t b) {
  const uint64_t distance = static_cast<uint64_t>(std::max(a, b)) - std::min(a, b);
  return distance == 0 ? 0 : 64 - __builtin_clzll(distance);
}

// Each rank wrote its clock and then triples, and a merge joins them with nothing in between. A
// clock in the wrong place shifts the triples, so that keys are read as counts and counts as
// stamps. This finds the division that takes the fewest bits to explain: small counts, stamps and
// clocks that are near the first clock and none later than its own, and keys that their rank owns.
class Divider {
 public:
  Divider(const std::string& path, size_t ranks) : path_(path), words_(path), ranks_(ranks) {
    for (size_t rank = 0; rank < ranks; ++rank) owners_.push_back(std::to_string(rank) + ".");
    std::sort(owners_.begin(), owners_.end());
    for (const std::string& owner : owners_) rank_of_part_.push_back(std::stoull(owner));
  }

  // The index of each rank's clock.
  std::vector<uint64_t> Divide() {
    const uint64_t triples = (words_.size() - ranks_) / 3;
    first_clock_ = words_[0];
    guesses_[0] = {0, first_clock_, false, std::make_shared<Start>(Start{0, nullptr})};
    for (uint64_t done = 0; done < triples; ++done) {
      StartParts(done, kBeam);
      TakeTriple(done);
    }
    StartParts(triples, UINT64_MAX / 2);
    const Guess& whole = guesses_.at(ranks_ - 1);
    if (whole.is_tied) {
      Fail(Code::kDataLoss, "'", path_, "' joins the histories of ", ranks_,
           " ranks, which cannot be "
           "told apart. To go on with no counts and stamps, move its folder away.");
    }
    std::vector<uint64_t> indices;
    for (const Start* start = whole.start.get(); start != nullptr; start = start->before.get()) {
      indices.push_back(start->index);
    }
    return {indices.rbegin(), indices.rend()};
  }

 private:
  static constexpr uint64_t kBeam = 400, kUnlikely = 64, kImpossible = 200;

  struct Start {
    uint64_t index;
    std::shared_ptr<const Start> before;
  };
  // The best way to have read so many triples and to be in some part.
  struct Guess {
    uint64_t bits;
    int64_t clock;
    bool is_tied;
    std::shared_ptr<const Start> start;
  };

  void StartParts(uint64_t triples, uint64_t beam) {
    for (auto guess = guesses_.begin(); guess != guesses_.end();) {
      const auto& [part, from] = *guess;
      if (from.bits > fewest_bits_ + beam) {
        guess = guesses_.erase(guess);
        continue;
      }
      if (part + 1 < ranks_) {
        const uint64_t index = part + 1 + 3 * triples;
        const uint64_t bits = from.bits + 2 * BitsBetween(words_[index], first_clock_);
        const auto [entry, is_new] = guesses_.try_emplace(part + 1);
        Guess& next = entry->second;
        if (is_new || bits < next.bits) {
          next = {bits, words_[index], from.is_tied,
                  std::make_shared<Start>(Start{index, from.start})};
        } else if (bits == next.bits) {
          next.is_tied = true;
        }
      }
      ++guess;
    }
  }

  void TakeTriple(uint64_t triples) {
    fewest_bits_ = UINT64_MAX;
    for (auto& [part, guess] : guesses_) {
      const uint64_t index = part + 1 + 3 * triples;
      const int64_t key = words_[index], count = words_[index + 1], stamp = words_[index + 2];
      guess.bits += BitsBetween(count, 0) + BitsBetween(stamp, first_clock_);
      if (count == 0 || (key >= 0 && key % ranks_ != rank_of_part_[part])) guess.bits += kUnlikely;
      if (count < 0 || count > kMostCount || stamp > guess.clock) guess.bits += kImpossible;
      fewest_bits_ = std::min(fewest_bits_, guess.bits);
    }
  }

  const std::string& path_;
  Words words_;
  size_t ranks_;
  std::vector<std::string> owners_;  // In the text order of their files' names.
  std::vector<uint64_t> rank_of_part_;
  int64_t first_clock_ = 0;
  uint64_t fewest_bits_ = 0;
  std::map<size_t, Guess> guesses_;  // By part.
};

}  // namespace

std::vector<Thresholds> ReadThresholds(const std::string& folder) {
  std::vector<Thresholds> all;
  if (!Exists(folder + "/table_2_threshold")) return all;
  for (const std::string& slice : SlicesIn(folder + "/table_2_threshold")) {
    const std::string bytes = ReadSmallFile(slice);
    const size_t count = bytes.size() / sizeof(Thresholds);
    if (count == 0 || count > kMostHistories || bytes.size() % sizeof(Thresholds) != 0) {
      Damaged(slice, "has ", bytes.size(), " bytes, which are not three int32 for each rank");
    }
    all.resize(all.size() + count);
    std::memcpy(&all[all.size() - count], bytes.data(), bytes.size());
    for (const Thresholds& one : all) {
      if (one.access < -1 || one.eviction < -1 || (one.is_counting & ~1) != 0) {
        Damaged(slice, "holds ", one.access, ", ", one.eviction, " and ", one.is_counting,
                ", which are not two thresholds and a flag");
      }
    }
  }
  return all;
}

std::vector<HistoryPart> FindHistory(const std::string& folder) {
  std::vector<HistoryPart> parts;
  if (!Exists(folder + "/history_record")) return parts;
  const std::vector<std::string> slices = SlicesIn(folder + "/history_record");
  const size_t ranks = slices.size() > 1 ? 1 : std::max<size_t>(1, ReadThresholds(folder).size());
  for (const std::string& slice : slices) {
    const uint64_t bytes = SizeOf(slice);
    if (bytes < 8 * ranks || (bytes - 8 * ranks) % sizeof(KeyHistory) != 0) {
      Damaged(slice, "has ", bytes,
              " bytes, which are not whole entries and a clock for each of the ", ranks,
              " ranks in table_2_threshold");
    }
    std::vector<uint64_t> starts = {0};
    if (ranks > 1) starts = Divider(slice, ranks).Divide();
    starts.push_back(bytes / 8);
    const std::unique_ptr<File> file = OpenFile(slice);
    for (size_t i = 0; i < ranks; ++i) {
      parts.push_back({slice, (starts[i] + 1) * 8, (starts[i + 1] - starts[i] - 1) / 3});
      file->Read(starts[i] * 8, &parts.back().clock, 8);
    }
  }
  return parts;
}

void ReadHistory(const HistoryPart& part, uint64_t first, size_t n, KeyHistory* entries) {
  OpenFile(part.path)->Read(part.offset + first * sizeof(KeyHistory), entries,
                            n * sizeof(KeyHistory));
  for (KeyHistory* entry = entries; entry != entries + n; ++entry) {
    if (entry->count < 0 || entry->count > kMostCount || entry->stamp > part.clock) {
      Damaged(part.path, "gives key ", entry->key, " a count of ", entry->count, " and the time ",
              entry->stamp, ", where its clock is ", part.clock);
    }
    if (part.clock == 0) entry->stamp = kNoTime;
  }
}

}  // namespace mxrec::checkpoint::rec_sdk
