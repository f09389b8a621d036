// The index is a sorted table in LevelDB's format: blocks of entries, a block that points to them,
// and a footer that points to that.

#include "engine/checkpoint/tensor_index.h"

#include <cstdint>
#include <cstring>

#include "engine/base/crc32c.h"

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

// The entries of the uncompressed block whose offset and size are at the front of `handle`.
std::string_view EntriesAt(std::string_view file, std::string_view handle) {
  Take(&file, TakeVarint(&handle));
  std::string_view block = Take(&file, TakeVarint(&handle));
  const bool is_compressed = Take(&file, 1)[0] != 0;
  const uint32_t crc = Crc32c(block.data(), block.size() + 1);
  const uint32_t masked = (crc >> 15 | crc << 17) + 0xa282ead8;
  if (is_compressed || Fixed<uint32_t>(Take(&file, 4)) != masked) throw NotUnderstood();
  TakeLast(&block, uint64_t{4} * Fixed<uint32_t>(TakeLast(&block, 4)));
  return block;
}

// Finds the first entry whose key is not below `name`. Gives its value, and its key in `key`.
std::optional<std::string_view> Seek(std::string_view entries, std::string_view name,
                                     std::string* key) {
  for (key->clear(); !entries.empty();) {
    const uint64_t shared = TakeVarint(&entries), own = TakeVarint(&entries);
    const uint64_t value_bytes = TakeVarint(&entries);
    if (shared > key->size()) throw NotUnderstood();
    key->resize(shared);
    *key += Take(&entries, own);
    const std::string_view value = Take(&entries, value_bytes);
    if (*key >= name) return value;
  }
  return std::nullopt;
}

}  // namespace

std::optional<bool> IndexLists(std::string_view index, std::string_view name) {
  try {
    std::string_view footer = TakeLast(&index, kFooterBytes);
    if (Fixed<uint64_t>(TakeLast(&footer, 8)) != kMagic) return std::nullopt;
    TakeVarint(&footer);  // The offset and size of a block that TensorFlow leaves empty.
    TakeVarint(&footer);
    std::string key;
    const auto block = Seek(EntriesAt(index, footer), name, &key);
    return block && Seek(EntriesAt(index, *block), name, &key) && key == name;
  } catch (const NotUnderstood&) {
    return std::nullopt;
  }
}

std::optional<bool> HasTensor(FileSystem& system, const std::string& prefix,
                              std::string_view name) {
  const std::string path = prefix + ".index";
  if (system.TypeOf(path) != FileType::kRegular) return std::nullopt;
  const std::unique_ptr<File> file = system.OpenToRead(path);
  const uint64_t bytes = file->Size();
  if (bytes > kMaxIndexBytes) return std::nullopt;
  std::string index(bytes, '\0');
  file->Read(0, index.data(), index.size());
  return IndexLists(index, name);
}

}  // namespace mxrec::checkpoint
