#include "engine/checkpoint/table_writer.h"

#include <algorithm>
#include <set>

#include "engine/base/error.h"
#include "engine/table/config.h"

namespace mxrec::checkpoint {

TableWriter::TableWriter(const Folder& folder, Manifest schema, std::optional<uint64_t> seed,
                         TableState state)
    : manifest_(std::move(schema)) {
  const std::set<std::string> slots(manifest_.slots.begin(), manifest_.slots.end());
  if (!IsTableName(manifest_.name) || manifest_.dim < 1 || manifest_.dim > kMaxDim ||
      slots.size() < manifest_.slots.size()) {
    Fail(Code::kInvalidArgument, "Cannot write a table named '", manifest_.name, "' of dim ",
         manifest_.dim, ". A name is 1 to 100 letters, digits, dots and underscores, dim is 1 to ",
         kMaxDim, ", and slots have different names.");
  }
  for (const std::string& slot : manifest_.row_wise_slots) {
    if (slots.count(slot) != 0) continue;
    Fail(Code::kInvalidArgument, "Table '", manifest_.name, "' has no slot '", slot,
         "' to be row-wise. List it among the slots too.");
  }
  manifest_.shard_count = 1;
  shard_.seed = seed;
  shard_.state = std::move(state);
  writer_ = std::make_unique<SegmentWriter>(folder, manifest_);
  converter_.emplace(manifest_.Layout(DType::kFloat32), manifest_.Layout(),
                     "table '" + manifest_.name + "'");
}

std::unique_ptr<SegmentWriter> TableWriter::TakeWriter() {
  if (!writer_) {
    Fail(Code::kFailedPrecondition, "The writer of table '", manifest_.name,
         "' is closed, or has failed. Start a new one.");
  }
  return std::move(writer_);
}

void TableWriter::Claim(KeyIndex& seen, Key key) const {
  if (key == kNoKey || seen.Find(key) != kNowhere) {
    Fail(Code::kInvalidArgument, "Table '", manifest_.name, "' cannot hold key ", key,
         key == kNoKey ? ", which means no key. Leave it out." : " twice. Keep one of them.");
  }
  seen.Insert(key, 0);
}

void TableWriter::AddRecords(const Key* keys, const std::byte* records, size_t n,
                             const Strings* strings) {
  std::unique_ptr<SegmentWriter> writer = TakeWriter();
  for (size_t i = 0; i < n; ++i) Claim(with_record_, keys[i]);
  writer->AddRecords(keys, converter_->Apply(keys, records, n), n, strings);
  writer_ = std::move(writer);
}

void TableWriter::AddHistory(const KeyHistory* entries, size_t n) {
  std::unique_ptr<SegmentWriter> writer = TakeWriter();
  for (size_t i = 0; i < n; ++i) {
    Claim(with_history_, entries[i].key);
    shard_.clock = std::max(shard_.clock, entries[i].stamp);
  }
  writer->AddHistory(entries, n);
  manifest_.has_history = true;
  writer_ = std::move(writer);
}

std::string TableWriter::Close() {
  shard_.segments = {TakeWriter()->Close(&lock_)};
  shard_.keys = with_record_.size();
  manifest_.shards = {shard_};
  with_record_ = KeyIndex();
  with_history_ = KeyIndex();
  return manifest_.Text();
}

}  // namespace mxrec::checkpoint
