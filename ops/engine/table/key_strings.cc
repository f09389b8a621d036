#include "engine/table/key_strings.h"

#include <algorithm>

#include "engine/base/error.h"

namespace mxrec {
namespace {

// More than a step makes. It bounds what steps leave that fail before they begin.
constexpr size_t kMostOffers = 256;

size_t WordsFor(uint64_t bytes) { return bytes / 8 + (bytes % 8 != 0); }

size_t HeapBytesOf(const std::string& text) {
  return text.size() > std::string().capacity() ? text.size() + 1 : 0;
}

}  // namespace

void Pack(Key key, std::string_view text, PackedStrings* packed) {
  const size_t start = packed->size();
  packed->resize(start + 2 + WordsFor(text.size()));
  int64_t* entry = packed->data() + start;
  entry[0] = key;
  entry[1] = static_cast<int64_t>(text.size());
  std::copy(text.begin(), text.end(), reinterpret_cast<char*>(entry + 2));
}

void ForEachPacked(const int64_t* words, size_t n,
                   const std::function<void(Key, std::string_view)>& visit) {
  for (size_t i = 0; i < n; i += 2 + WordsFor(words[i + 1])) {
    if (n - i < 2 || WordsFor(words[i + 1]) > n - i - 2) {
      Fail(Code::kInvalidArgument, "The packed strings of some keys are cut short at word ", i,
           ".");
    }
    visit(words[i],
          {reinterpret_cast<const char*>(words + i + 2), static_cast<size_t>(words[i + 1])});
  }
}

size_t KeyStrings::bytes() const {
  return index_.bytes() + texts_.size() * sizeof(std::string) + text_bytes_ +
         free_.capacity() * sizeof(Location);
}

Strings KeyStrings::Of(const Key* keys, size_t n) const {
  std::vector<Location> numbers(n);
  index_.Find(keys, n, numbers.data());
  Strings strings;
  for (const Location number : numbers) {
    strings.Add(number == kNowhere ? std::string_view() : texts_[number]);
  }
  return strings;
}

void KeyStrings::Put(Key key, std::string_view text) {
  if (text.empty()) return;
  std::string copy(text);
  if (free_.empty()) {
    texts_.emplace_back();
    free_.push_back(static_cast<Location>(texts_.size() - 1));
  }
  index_.Insert(key, free_.back());
  text_bytes_ += HeapBytesOf(copy);
  texts_[free_.back()].swap(copy);
  free_.pop_back();
}

void KeyStrings::Erase(Key key) {
  const Location number = index_.Find(key);
  if (number == kNowhere) return;
  index_.Erase(key);
  text_bytes_ -= HeapBytesOf(texts_[number]);
  std::string().swap(texts_[number]);
  free_.push_back(number);
}

void KeyStrings::Offer(PackedStrings packed, int64_t steps) {
  while (!offers_.empty() && (offers_.back().steps + 1 < steps || offers_.size() == kMostOffers)) {
    offers_.pop_back();
  }
  offers_.push_front({std::move(packed), steps});
}

void KeyStrings::ForEachOffer(const std::function<bool(const PackedStrings&)>& take) const {
  for (const Offered& offer : offers_) {
    if (!take(offer.packed)) return;
  }
}

}  // namespace mxrec
