#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/strings.h"
#include "engine/table/key_index.h"

namespace mxrec {

// Keys with their strings, as they travel between ops and ranks. Each has a word for the key, one
// for the string's length, and its bytes in as many more as they need. Two such arrays laid end to
// end are another.
using PackedStrings = std::vector<int64_t>;

void Pack(Key key, std::string_view text, PackedStrings* packed);
// Throws at an entry that is not whole.
void ForEachPacked(const int64_t* words, size_t n,
                   const std::function<void(Key, std::string_view)>& visit);

// The strings that a table's keys are fingerprints of. They stay in RAM whichever tier holds the
// row. Not thread-safe.
//
// A step offers its strings before it is known which of its keys are admitted. So a key has its
// string from the moment that it has a row, and a key that gets no row leaves none behind.
class KeyStrings {
 public:
  size_t size() const { return index_.size(); }
  size_t bytes() const;

  bool Has(Key key) const { return index_.Find(key) != kNowhere; }
  // Empty for a key that has none.
  Strings Of(const Key* keys, size_t n) const;
  // `key` has none yet. An empty `text` is left out.
  void Put(Key key, std::string_view text);
  void Erase(Key key);  // An unknown key is ignored.

  // `steps` is how many have begun. An offer is for the last of those or the next, and lapses
  // after.
  void Offer(PackedStrings packed, int64_t steps);
  // Newest first, until `take` returns false.
  void ForEachOffer(const std::function<bool(const PackedStrings&)>& take) const;

 private:
  struct Offered {
    PackedStrings packed;
    int64_t steps;
  };

  KeyIndex index_;
  std::deque<std::string> texts_;
  std::vector<Location> free_;
  size_t text_bytes_ = 0;
  std::deque<Offered> offers_;
};

}  // namespace mxrec
