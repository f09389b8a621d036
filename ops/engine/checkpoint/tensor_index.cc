// The index is a sorted table in LevelDB's format: blocks of entries, a block that points to them,
// and a footer that points to that.

#include "engine/checkpoint/tensor_index.h"

#include <cinttypes>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "engine/base/crc32c.h"
#include "engine/base/error.h"

namespace mxrec::checkpoint {
namespace {

constexpr uint64_t kMaxIndexBytes = uint64_t{256} << 20;
constexpr size_t kFooterBytes = 48;
constexpr uint64_t kMagic = 0xdb4775248b80fb57;

struct NotUnderstood {};

std::string_view Take(std::string_view* rest, uint64_t bytes) {
  if (bytes > rest->size()) throw NotUnderstood();
  const std::string_view front = rest->substr(0, bytes);
  rest->remove_prefix(bytes);
  return front;
}

std::string_view TakeLast(std::string_view* rest, uint64_t bytes) {
  if (bytes > rest->size()) throw NotUnderstood();
  const std::string_view back = rest->substr(rest->size() - bytes);
  rest->remove_suffix(bytes);
  return back;
}

template <typename T>
T Fixed(std::string_view bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  return value;
}

uint64_t TakeVarint(std::string_view* rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(Take(rest, 1)[0]);
    value |= uint64_t{byte & 127u} << shift;
    if (byte < 128) return value;
  }
  throw NotUnderstood();
}

uint32_t Masked(uint32_t crc) { return (crc >> 15 | crc << 17) + 0xa282ead8; }

// The entries of the uncompressed block whose offset and size are at the front of `handle`.
std::string_view EntriesAt(std::string_view file, std::string_view handle) {
  Take(&file, TakeVarint(&handle));
  std::string_view block = Take(&file, TakeVarint(&handle));
  const bool is_compressed = Take(&file, 1)[0] != 0;
  const uint32_t masked = Masked(Crc32c(block.data(), block.size() + 1));
  if (is_compressed || Fixed<uint32_t>(Take(&file, 4)) != masked) throw NotUnderstood();
  TakeLast(&block, uint64_t{4} * Fixed<uint32_t>(TakeLast(&block, 4)));
  return block;
}

// Takes an entry off the front. Gives its value, and turns `key` from the previous key into its
// own.
std::string_view TakeEntry(std::string_view* entries, std::string* key) {
  const uint64_t shared = TakeVarint(entries), own = TakeVarint(entries);
  const uint64_t value_bytes = TakeVarint(entries);
  if (shared > key->size()) throw NotUnderstood();
  key->resize(shared);
  *key += Take(entries, own);
  return Take(entries, value_bytes);
}

// Finds the first entry whose key is not below `name`. Gives its value, and its key in `key`.
std::optional<std::string_view> Seek(std::string_view entries, std::string_view name,
                                     std::string* key) {
  for (key->clear(); !entries.empty();) {
    const std::string_view value = TakeEntry(&entries, key);
    if (*key >= name) return value;
  }
  return std::nullopt;
}

// Takes the footer off `index`. Gives the entries that point to its blocks.
std::string_view TakeBlockList(std::string_view* index) {
  std::string_view footer = TakeLast(index, kFooterBytes);
  if (Fixed<uint64_t>(TakeLast(&footer, 8)) != kMagic) throw NotUnderstood();
  TakeVarint(&footer);  // The offset and size of a block that TensorFlow leaves empty.
  TakeVarint(&footer);
  return EntriesAt(*index, footer);
}

// The integer fields of a protocol buffer, by their numbers.
std::map<uint64_t, uint64_t> IntegerFields(std::string_view message) {
  std::map<uint64_t, uint64_t> fields;
  while (!message.empty()) {
    const uint64_t tag = TakeVarint(&message);
    switch (tag & 7) {
      case 0:
        fields[tag >> 3] = TakeVarint(&message);
        break;
      case 2:
        Take(&message, TakeVarint(&message));
        break;
      case 5:
        fields[tag >> 3] = Fixed<uint32_t>(Take(&message, 4));
        break;
      default:
        throw NotUnderstood();
    }
  }
  return fields;
}

// Empty if it is missing.
std::string ReadIndex(FileSystem& system, const std::string& prefix) {
  const std::string path = prefix + ".index";
  if (system.TypeOf(path) != FileType::kRegular) return "";
  const std::unique_ptr<File> file = system.OpenToRead(path);
  const uint64_t bytes = file->Size();
  if (bytes > kMaxIndexBytes) return "";
  std::string index(bytes, '\0');
  file->Read(0, index.data(), index.size());
  return index;
}

}  // namespace

std::optional<bool> IndexLists(std::string_view index, std::string_view name) {
  try {
    std::string key;
    const auto block = Seek(TakeBlockList(&index), name, &key);
    return block && Seek(EntriesAt(index, *block), name, &key) && key == name;
  } catch (const NotUnderstood&) {
    return std::nullopt;
  }
}

std::optional<bool> HasTensor(FileSystem& system, const std::string& prefix,
                              std::string_view name) {
  return IndexLists(ReadIndex(system, prefix), name);
}

TensorList ListTensors(FileSystem& system, const std::string& prefix) {
  const std::string bytes = ReadIndex(system, prefix);
  std::string_view index = bytes;
  TensorList list{prefix, 0, {}};
  try {
    std::string last_name, name;
    for (std::string_view blocks = TakeBlockList(&index); !blocks.empty();) {
      for (auto entries = EntriesAt(index, TakeEntry(&blocks, &last_name)); !entries.empty();) {
        // A BundleEntryProto, or under the empty name a BundleHeaderProto.
        auto fields = IntegerFields(TakeEntry(&entries, &name));
        if (name.empty()) {
          list.shards = fields[1];
        } else {
          list.entries[name] = {fields[1], fields[3], fields[4], fields[5], fields[6]};
        }
      }
    }
  } catch (const NotUnderstood&) {
    return {};
  }
  return list;
}

std::optional<double> ReadScalar(FileSystem& system, const TensorList& tensors,
                                 const std::string& name) {
  const auto found = tensors.entries.find(name);
  if (found == tensors.entries.end()) return std::nullopt;
  const TensorList::Entry& entry = found->second;
  const bool is_short = entry.type == kFloatTensor || entry.type == kInt32Tensor;
  if ((!is_short && entry.type != kInt64Tensor) || entry.bytes != (is_short ? 4 : 8)) {
    return std::nullopt;
  }
  char suffix[64];
  std::snprintf(suffix, sizeof(suffix), ".data-%05" PRIu64 "-of-%05" PRIu64, entry.shard,
                tensors.shards);
  const std::string path = tensors.prefix + suffix;
  std::string bytes(entry.bytes, '\0');
  system.OpenToRead(path)->Read(entry.offset, bytes.data(), bytes.size());
  if (Masked(Crc32c(bytes.data(), bytes.size())) != entry.checksum) {
    Fail(Code::kDataLoss, "'", path, "' is damaged where it holds '", name,
         "'. Replace it with a whole copy, or use another checkpoint.");
  }
  if (entry.type == kFloatTensor) return Fixed<float>(bytes);
  return is_short ? Fixed<int32_t>(bytes) : Fixed<int64_t>(bytes);
}

}  // namespace mxrec::checkpoint
