#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "engine/table/table.h"

namespace mxrec {

class TableResource;

// Owns one Table, and closes it when it is destroyed. Ops and Python name the table by `number`.
class TableHandle {
 public:
  TableHandle(std::shared_ptr<TableResource> resource, TableConfig config);
  TableHandle(const TableHandle&) = delete;
  TableHandle& operator=(const TableHandle&) = delete;
  ~TableHandle();

  int64_t number() const { return number_; }
  // Makes this the resource's `latest` table.
  void MarkUsed();

 private:
  const std::shared_ptr<TableResource> resource_;
  const int process_;
  const std::shared_ptr<Table> table_;
  const int64_t number_;
};

// Shares the table that has this handle number. Throws if there is none.
std::shared_ptr<Table> TableOf(int64_t handle);

// A table as a model declares it: its config, and the Tables opened from that, each with contents
// of its own. It lives as long as its owner or one of its handles does. Thread-safe.
class TableResource : public std::enable_shared_from_this<TableResource> {
 public:
  struct Kept {
    int64_t handle;  // 0 once dropped.
    bool is_open;
    std::shared_ptr<Table> table;
  };

  // `text` is as for ParseConfig. The id in it names the resource in this process.
  static std::shared_ptr<TableResource> Create(const std::string& text);
  // Null if there is none.
  static std::shared_ptr<TableResource> Find(uint64_t id);
  // Opens the table that a graph describes. A session does not see edits to a graph that it has
  // run, so the resource's config replaces `text`, unless `text` was opened while it was that
  // config: an export may hold it. An imported graph, whose table nobody owns, opens as it is.
  static std::unique_ptr<TableHandle> OpenStored(const std::string& text);

  // Sets the config of the tables that are opened from now on. The id stays.
  void Configure(std::string text);
  // A new table, which needs a Reset or a restore.
  std::unique_ptr<TableHandle> Open();

  // Of the open tables, the one that was opened or marked as used last; or null.
  std::shared_ptr<Table> latest();
  std::vector<int64_t> open_handles();
  // Those of `latest`, or else of the table that closed last.
  Stats stats();

  // Other ranks may need a shard after its handle has closed. So from this call on the resource
  // shares each table that is opened, which keeps its number valid, until DropKept.
  void KeepTables();
  // In the order of their opening.
  std::vector<Kept> kept();
  // Does nothing while that table is open.
  void DropKept(size_t index);

 private:
  friend class TableHandle;

  static std::shared_ptr<TableResource> Register(uint64_t id);
  std::string TextToOpen(const std::string& stored);

  ForkSafeMutex mutex_;
  std::string text_;                          // Empty for an imported graph's.
  std::unordered_set<size_t> opened_texts_;   // Their hashes.
  std::vector<std::shared_ptr<Table>> open_;  // The latest is last.
  std::set<int64_t> open_handles_;
  Stats last_stats_ = {{"keys", 0}};
  std::optional<std::vector<Kept>> kept_;
};

}  // namespace mxrec
