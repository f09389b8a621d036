#include "engine/table/registry.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/fork.h"

namespace mxrec {
namespace {

struct Revisions {
  std::string latest;
  std::unordered_set<size_t> opened;  // Hashes of texts.
};

struct Registry {
  ForkSafeMutex mutex;
  int64_t last_number = 0;
  std::unordered_map<int64_t, std::shared_ptr<Table>> tables;
  std::unordered_map<uint64_t, std::vector<int64_t>> numbers_by_id;  // The one used last is last.
  std::unordered_map<uint64_t, std::optional<Stats>> last_stats;
  std::unordered_map<uint64_t, std::vector<KeptTable>> kept;
  std::unordered_map<uint64_t, Revisions> revisions;
};

// Never destroyed: a session may close while the process exits.
Registry& TheRegistry() {
  static auto* registry = new Registry;
  return *registry;
}

// It counts the edits to a table's ops, which no options can make up for.
std::string RevisionIn(const std::string& text) {
  const size_t start = std::min(text.find("\nrevision="), text.size());
  return text.substr(start, text.find('\n', start + 1) - start);
}

}  // namespace

TableHandle::TableHandle(TableOptions options)
    : table_(std::make_shared<Table>(std::move(options))), process_(getpid()) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  number_ = ++registry.last_number;
  registry.tables[number_] = table_;
  registry.numbers_by_id[table_->options().id].push_back(number_);
  const auto kept = registry.kept.find(table_->options().id);
  if (kept != registry.kept.end()) kept->second.push_back({number_, true});
}

TableHandle::~TableHandle() {
  // A forked child leaves its parent's table in the registry: freeing it waits for threads.
  if (process_ != getpid()) return;
  Stats stats = table_->stats();
  const uint64_t id = table_->options().id;
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  bool stays = false;
  if (const auto kept = registry.kept.find(id); kept != registry.kept.end()) {
    for (KeptTable& table : kept->second) {
      if (table.handle != number_) continue;
      table.is_open = false;
      stays = true;
    }
  }
  if (!stays) registry.tables.erase(number_);
  std::vector<int64_t>& numbers = registry.numbers_by_id[id];
  numbers.erase(std::find(numbers.begin(), numbers.end(), number_));
  if (numbers.empty()) registry.numbers_by_id.erase(id);
  const auto watched = registry.last_stats.find(id);
  if (watched != registry.last_stats.end()) watched->second = std::move(stats);
}

void TableHandle::MarkUsed() {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  std::vector<int64_t>& numbers = registry.numbers_by_id[table_->options().id];
  const auto place = std::find(numbers.begin(), numbers.end(), number_);
  std::rotate(place, place + 1, numbers.end());
}

std::shared_ptr<Table> TableOf(int64_t handle) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  const auto entry = registry.tables.find(handle);
  if (entry == registry.tables.end()) {
    Fail(Code::kFailedPrecondition, "No live table has the handle ", handle,
         ". A handle is valid only in its own process, while its session is open.");
  }
  return entry->second;
}

std::shared_ptr<Table> LatestTable(uint64_t id) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  const auto entry = registry.numbers_by_id.find(id);
  return entry != registry.numbers_by_id.end() ? registry.tables[entry->second.back()] : nullptr;
}

void WatchTable(uint64_t id) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  registry.last_stats.try_emplace(id);
}

void ForgetTable(uint64_t id) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  registry.last_stats.erase(id);
  registry.revisions.erase(id);
}

void ReviseOptions(uint64_t id, std::string text) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  registry.revisions[id].latest = std::move(text);
}

TableOptions OptionsToOpen(const std::string& text) {
  TableOptions options = ParseOptions(text);
  const size_t hash = std::hash<std::string>()(text);
  Registry& registry = TheRegistry();
  std::unique_lock<ForkSafeMutex> lock(registry.mutex);
  Revisions* revisions = nullptr;
  if (const auto entry = registry.revisions.find(options.id); entry != registry.revisions.end()) {
    revisions = &entry->second;
    if (revisions->latest == text) revisions->opened.insert(hash);
  }
  if (revisions == nullptr || revisions->opened.count(hash) != 0) return options;
  const std::string latest = revisions->latest;
  lock.unlock();
  if (RevisionIn(latest) != RevisionIn(text)) {
    Fail(Code::kFailedPrecondition, "Table '", options.name,
         "' was changed, as by an optimizer or a warm start, after this session had run its graph, "
         "and a session "
         "does not see such an edit. Build the whole model before the first Session.run, or open "
         "a new session.");
  }
  return ParseOptions(latest);
}

std::optional<Stats> StatsOf(uint64_t id) {
  if (const std::shared_ptr<Table> table = LatestTable(id)) return table->stats();
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  const auto entry = registry.last_stats.find(id);
  return entry != registry.last_stats.end() ? entry->second : std::nullopt;
}

void KeepTables(uint64_t id) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  registry.kept.try_emplace(id);
}

std::vector<KeptTable> KeptTables(uint64_t id) {
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  const auto kept = registry.kept.find(id);
  return kept != registry.kept.end() ? kept->second : std::vector<KeptTable>();
}

void DropKept(uint64_t id, size_t session) {
  std::shared_ptr<Table> freed_after_the_lock;
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  const auto kept = registry.kept.find(id);
  if (kept == registry.kept.end() || session >= kept->second.size()) return;
  KeptTable& table = kept->second[session];
  if (table.is_open || table.handle == 0) return;
  freed_after_the_lock = std::move(registry.tables[table.handle]);
  registry.tables.erase(std::exchange(table.handle, 0));
}

void StopKeeping(uint64_t id) {
  for (size_t session = KeptTables(id).size(); session-- > 0;) DropKept(id, session);
  Registry& registry = TheRegistry();
  std::lock_guard<ForkSafeMutex> lock(registry.mutex);
  registry.kept.erase(id);
}

}  // namespace mxrec
