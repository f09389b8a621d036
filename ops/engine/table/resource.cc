#include "engine/table/resource.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/weak_registry.h"

namespace mxrec {
namespace {

auto& live_tables = *new WeakRegistry<Table>;
auto& live_resources = *new WeakRegistry<TableResource, uint64_t>;

// It counts the edits to a table's ops, which no config can make up for.
std::string RevisionIn(const std::string& text) {
  const size_t start = std::min(text.find("\nrevision="), text.size());
  return text.substr(start, text.find('\n', start + 1) - start);
}

}  // namespace

// A forked child leaves its parent's tables alone: freeing one waits for threads that it lacks.
TableHandle::TableHandle(std::shared_ptr<TableResource> resource, TableConfig config)
    : resource_(std::move(resource)),
      process_(getpid()),
      table_(new Table(std::move(config)),
             [process = process_](Table* table) {
               if (process == getpid()) delete table;
             }),
      number_(live_tables.Add(table_)) {
  std::lock_guard lock(resource_->mutex_);
  resource_->open_.push_back(table_);
  resource_->open_handles_.insert(number_);
  if (resource_->kept_) resource_->kept_->push_back({number_, true, table_});
}

TableHandle::~TableHandle() {
  if (process_ != getpid()) return;
  Stats stats = {{"keys", 0}};
  try {
    stats = table_->stats();
  } catch (const std::exception&) {
    // There is no memory to finish a staged step with.
  }
  std::lock_guard lock(resource_->mutex_);
  resource_->last_stats_ = std::move(stats);
  auto& open = resource_->open_;
  open.erase(std::find(open.begin(), open.end(), table_));
  resource_->open_handles_.erase(number_);
  if (!resource_->kept_) return;
  for (TableResource::Kept& kept : *resource_->kept_) kept.is_open &= kept.handle != number_;
}

void TableHandle::MarkUsed() {
  std::lock_guard lock(resource_->mutex_);
  auto& open = resource_->open_;
  const auto own = std::find(open.begin(), open.end(), table_);
  std::rotate(own, own + 1, open.end());
}

std::shared_ptr<Table> TableOf(int64_t handle) {
  if (auto table = live_tables.Find(handle)) return table;
  Fail(Code::kFailedPrecondition, "No live table has the handle ", handle,
       ". A handle is valid only in its own process, while its session is open.");
}

std::shared_ptr<TableResource> TableResource::Register(uint64_t id) {
  const auto resource = std::make_shared<TableResource>();
  live_resources.Put(id, resource);
  return resource;
}

std::shared_ptr<TableResource> TableResource::Create(const std::string& text) {
  const auto resource = Register(ParseConfig(text).id);
  resource->Configure(text);
  return resource;
}

std::shared_ptr<TableResource> TableResource::Find(uint64_t id) { return live_resources.Find(id); }

std::unique_ptr<TableHandle> TableResource::OpenStored(const std::string& text) {
  TableConfig config = ParseConfig(text);
  auto resource = Find(config.id);
  if (!resource) resource = Register(config.id);
  const std::string chosen = resource->TextToOpen(text);
  if (RevisionIn(chosen) != RevisionIn(text)) {
    Fail(Code::kFailedPrecondition, "Table '", config.name,
         "' was changed, as by an optimizer or a warm start, after this session had run its graph, "
         "and a session does not see such an edit. Build the whole model before the first "
         "Session.run, or open a new session.");
  }
  if (chosen != text) config = ParseConfig(chosen);
  return std::make_unique<TableHandle>(resource, std::move(config));
}

std::string TableResource::TextToOpen(const std::string& stored) {
  const size_t hash = std::hash<std::string>()(stored);
  std::lock_guard lock(mutex_);
  if (stored == text_) opened_texts_.insert(hash);
  return text_.empty() || opened_texts_.count(hash) != 0 ? stored : text_;
}

void TableResource::Configure(std::string text) {
  std::lock_guard lock(mutex_);
  text_ = std::move(text);
}

std::unique_ptr<TableHandle> TableResource::Open() {
  return std::make_unique<TableHandle>(shared_from_this(), ParseConfig(TextToOpen("")));
}

std::shared_ptr<Table> TableResource::latest() {
  std::lock_guard lock(mutex_);
  return open_.empty() ? nullptr : open_.back();
}

std::vector<int64_t> TableResource::open_handles() {
  std::lock_guard lock(mutex_);
  return {open_handles_.begin(), open_handles_.end()};
}

Stats TableResource::stats() {
  if (const auto table = latest()) return table->stats();
  std::lock_guard lock(mutex_);
  return last_stats_;
}

void TableResource::KeepTables() {
  std::lock_guard lock(mutex_);
  if (!kept_) kept_.emplace();
}

std::vector<TableResource::Kept> TableResource::kept() {
  std::lock_guard lock(mutex_);
  return kept_.value_or(std::vector<Kept>());
}

void TableResource::DropKept(size_t index) {
  Kept freed_after_the_lock{};
  std::lock_guard lock(mutex_);
  if (!kept_ || index >= kept_->size() || (*kept_)[index].is_open) return;
  std::swap(freed_after_the_lock, (*kept_)[index]);
}

}  // namespace mxrec
