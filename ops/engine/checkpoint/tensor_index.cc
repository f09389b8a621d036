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

// The integer fields of a protocol buffer, by their numbers. `second` gets each message in field 2.
std::map<uint64_t, uint64_t> IntegerFields(std::string_view message,
                                           std::vector<std::string_view>* second = nullptr) {
  std::map<uint64_t, uint64_t> fields;
  while (!message.empty()) {
    const uint64_t tag = TakeVarint(&message);
    switch (tag & 7) {
      case 0:
        fields[tag >> 3] = TakeVarint(&message);
        break;
      case 2: {
        const std::string_view inner = Take(&message, TakeVarint(&message));
        if (second != nullptr && tag >> 3 == 2) second->push_back(inner);
        break;
      }
      case 5:
        fields[tag >> 3] = Fixed<uint32_t>(Take(&message, 4));
        break;
      default:
        throw NotUnderstood();
    }
  }
  return fields;
}

std::vector<uint64_t> ShapeIn(std::string_view entry) {
  std::vector<std::string_view> shapes, axes;
  IntegerFields(entry, &shapes);
  for (const std::string_view shape : shapes) IntegerFields(shape, &axes);
  std::vector<uint64_t> sizes;
  for (const std::string_view axis : axes) sizes.push_back(IntegerFields(axis)[1]);
  return sizes;
}

// A start or a length in a partition's key. It begins with as many one bits as it has bytes, but
// for -1, which stands for a whole axis.
int64_t TakeExtent(std::string_view* key) {
  const auto first = static_cast<uint8_t>(Take(key, 1)[0]);
  if (first == 0x7f) return -1;
  int bytes = 0;
  while (bytes < 8 && (first << bytes & 0x80) != 0) ++bytes;
  if (bytes == 0 || bytes == 8) throw NotUnderstood();
  int64_t value = first & 0xff >> bytes;
  for (const char next : Take(key, bytes - 1)) value = value << 8 | static_cast<uint8_t>(next);
  return value;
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

using IndexEntries = std::map<std::string, std::string>;

IndexEntries AllEntries(std::string_view index, const std::string& path) {
  IndexEntries all;
  try {
    std::string last_name, name;
    for (std::string_view blocks = TakeBlockList(&index); !blocks.empty();) {
      for (auto entries = EntriesAt(index, TakeEntry(&blocks, &last_name)); !entries.empty();) {
        const std::string_view entry = TakeEntry(&entries, &name);
        all[name] = entry;
      }
    }
    IntegerFields(all[""]);
  } catch (const NotUnderstood&) {
    Fail(Code::kDataLoss, "'", path, "' is damaged, or is not the index of a TensorFlow ",
         "checkpoint. Replace it with a whole copy, or use another checkpoint.");
  }
  return all;
}

std::string Varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

template <typename T>
std::string BytesOfFixed(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// Adds a block to `file`, and gives its offset and size. No key shares its start with another.
std::string AppendBlock(const IndexEntries& entries, std::string* file) {
  std::string block, restarts;
  for (const auto& [key, value] : entries) {
    restarts += BytesOfFixed<uint32_t>(block.size());
    block += Varint(0) + Varint(key.size()) + Varint(value.size()) + key + value;
  }
  if (restarts.empty()) restarts = BytesOfFixed<uint32_t>(0);
  block += restarts + BytesOfFixed<uint32_t>(restarts.size() / 4);
  const std::string handle = Varint(file->size()) + Varint(block.size());
  block += '\0';  // It is not compressed.
  *file += block + BytesOfFixed(Masked(Crc32c(block.data(), block.size())));
  return handle;
}

std::string IndexOf(const IndexEntries& all) {
  constexpr size_t kEntriesInBlock = 1024;
  std::string file;
  IndexEntries block, blocks;
  for (const auto& entry : all) {
    block.insert(entry);
    if (block.size() < kEntriesInBlock && &entry != &*all.rbegin()) continue;
    blocks[entry.first] = AppendBlock(block, &file);
    block.clear();
  }
  std::string footer = AppendBlock({}, &file);
  footer += AppendBlock(blocks, &file);
  footer.resize(kFooterBytes - sizeof(kMagic));
  return file + footer + BytesOfFixed(kMagic);
}

// A BundleEntryProto.
std::string ByteVectorEntry(const std::string& value, uint64_t shard, uint64_t offset) {
  const auto integer = [](int field, uint64_t n) { return Varint(field << 3) + Varint(n); };
  const auto second = [](const std::string& message) {
    return Varint(2 << 3 | 2) + Varint(message.size()) + message;
  };
  return integer(1, kUint8Tensor) + second(second(integer(1, value.size()))) + integer(3, shard) +
         integer(4, offset) + integer(5, value.size()) + Varint(6 << 3 | 5) +
         BytesOfFixed(Masked(Crc32c(value.data(), value.size())));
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
        const std::string_view entry = TakeEntry(&entries, &name);
        auto fields = IntegerFields(entry);
        if (name.empty()) {
          list.shards = fields[1];
        } else {
          list.entries[name] = {fields[1], fields[3], fields[4],
                                fields[5], fields[6], ShapeIn(entry)};
        }
      }
    }
  } catch (const NotUnderstood&) {
    return {};
  }
  return list;
}

std::map<uint64_t, TensorList::Entry> PartsOf(const TensorList& tensors, const std::string& name) {
  const TensorList::Entry& whole = tensors.entries.at(name);
  if (whole.bytes != 0) return {{0, whole}};
  // A partition's key is a zero, the name, its end, the rank, and each axis's start and length.
  const std::string start = '\0' + name + std::string("\0\1\1", 3);
  std::map<uint64_t, TensorList::Entry> parts;
  try {
    for (auto found = tensors.entries.lower_bound(start);
         found != tensors.entries.end() && found->first.compare(0, start.size(), start) == 0;
         ++found) {
      std::string_view key = std::string_view(found->first).substr(start.size());
      Take(&key, 1);
      const int64_t first_row = TakeExtent(&key);
      TakeExtent(&key);
      for (size_t axis = 1; axis < whole.shape.size(); ++axis) {
        const int64_t first = TakeExtent(&key), length = TakeExtent(&key);
        const bool is_whole = length == -1 || static_cast<uint64_t>(length) == whole.shape[axis];
        if (first != 0 || !is_whole) return {};
      }
      parts[first_row] = found->second;
    }
  } catch (const NotUnderstood&) {
    return {};
  }
  return parts;
}

std::string DataPath(const TensorList& tensors, const TensorList::Entry& entry) {
  char suffix[64];
  std::snprintf(suffix, sizeof(suffix), ".data-%05" PRIu64 "-of-%05" PRIu64, entry.shard,
                tensors.shards);
  return tensors.prefix + suffix;
}

void CheckTensor(const TensorList::Entry& entry, uint32_t crc, const std::string& path,
                 const std::string& name) {
  if (Masked(crc) == entry.checksum) return;
  Fail(Code::kDataLoss, "'", path, "' is damaged where it holds '", name,
       "'. Replace it with a whole copy, or use another checkpoint.");
}

uint64_t DataFileCount(std::string_view index, const std::string& path) {
  return IntegerFields(AllEntries(index, path)[""])[1];
}

std::string WithByteVectors(std::string_view index, const std::string& path,
                            const std::map<std::string, std::string>& values, uint64_t shard,
                            uint64_t offset) {
  IndexEntries all = AllEntries(index, path);
  for (const auto& [name, value] : values) {
    all[name] = ByteVectorEntry(value, shard, offset);
    offset += value.size();
  }
  return IndexOf(all);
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
  const std::string path = DataPath(tensors, entry);
  std::string bytes(entry.bytes, '\0');
  system.OpenToRead(path)->Read(entry.offset, bytes.data(), bytes.size());
  CheckTensor(entry, Crc32c(bytes.data(), bytes.size()), path, name);
  if (entry.type == kFloatTensor) return Fixed<float>(bytes);
  return is_short ? Fixed<int32_t>(bytes) : Fixed<int64_t>(bytes);
}

}  // namespace mxrec::checkpoint
