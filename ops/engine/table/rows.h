#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <string>

#include "engine/base/keys.h"
#include "engine/base/strings.h"

namespace mxrec {

constexpr int64_t kNoTime = std::numeric_limits<int64_t>::min();

// What admission and eviction know of one key, which may or may not have a row.
struct KeyHistory {
  Key key;
  int64_t count;
  int64_t stamp;  // kNoTime if the key has never been seen with a timestamp.
};

// The pointers last for the call only. `records` are laid end to end: see RecordLayout.
using RecordSink = std::function<void(const Key* keys, const std::byte* records, size_t n)>;
using HistorySink = std::function<void(const KeyHistory* entries, size_t n)>;

// What a checkpoint keeps of a table besides its keys, by name. See docs/formats.md.
using TableState = std::map<std::string, int64_t>;

inline int64_t ValueIn(const TableState& state, const char* name, int64_t otherwise) {
  const auto entry = state.find(name);
  return entry != state.end() ? entry->second : otherwise;
}

enum class Selection { kAll, kChanged };

// A table's contents, as far as reading goes. The caller holds the table's lock.
class Rows {
 public:
  virtual ~Rows() = default;

  virtual size_t size() const = 0;
  virtual uint64_t seed() const = 0;
  virtual int64_t clock() const { return kNoTime; }  // The largest plausible timestamp seen.
  virtual TableState state() const { return {}; }

  // Fills `weights` and `found` [n]. An unknown key gives zeros. Changes nothing.
  virtual void Read(const Key* keys, size_t n, std::byte* weights, bool* found) = 0;

  // What the keys are fingerprints of, or the empty string where that is not known.
  virtual Strings StringsOf(const Key*, size_t n) { return {{}, std::vector<size_t>(n)}; }

  // Stream through a fixed buffer, in no particular order. kChanged selects what has changed since
  // the last save. A throw from `sink` ends the scan and harms nothing.
  virtual void ScanRecords(Selection selection, const RecordSink& sink) = 0;
  virtual void ScanHistory(Selection, const HistorySink&) {}
};

}  // namespace mxrec
