#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/table/table.h"

namespace mxrec {

// The process's live tables, so that ops and Python can name one by a number. Thread-safe.

// Keeps a table registered. Each session that runs a table's graph holds one.
class TableHandle {
 public:
  explicit TableHandle(TableOptions options);
  TableHandle(const TableHandle&) = delete;
  TableHandle& operator=(const TableHandle&) = delete;
  ~TableHandle();

  int64_t number() const { return number_; }
  // Makes this the table that LatestTable gives for its id.
  void MarkUsed();

 private:
  std::shared_ptr<Table> table_;
  int64_t number_;
  int process_;
};

// Throws if no live table has this handle number.
std::shared_ptr<Table> TableOf(int64_t handle);

// Of the live tables with this TableOptions::id, the one used last; or null.
std::shared_ptr<Table> LatestTable(uint64_t id);

// From Watch to Forget, StatsOf still answers once the last table with this id is gone.
void WatchTable(uint64_t id);
void ForgetTable(uint64_t id);
std::optional<Stats> StatsOf(uint64_t id);

// A session does not see edits to a graph that it has run, even if it has yet to open a table. So
// until ForgetTable, OptionsToOpen takes this text in place of those that the table had before.
void ReviseOptions(uint64_t id, std::string text);
// A text that was opened while it was the latest stays valid, since an export may hold it.
TableOptions OptionsToOpen(const std::string& text);

// Other ranks may need a shard after its session has closed. From KeepTables on, each new table
// with this id stays, and its handle valid, until DropKept or StopKeeping.
struct KeptTable {
  int64_t handle;  // 0 once dropped.
  bool is_open;    // Its session is.
};
void KeepTables(uint64_t id);
// One for each session, oldest first.
std::vector<KeptTable> KeptTables(uint64_t id);
// Does nothing while that session is open.
void DropKept(uint64_t id, size_t session);
void StopKeeping(uint64_t id);

}  // namespace mxrec
