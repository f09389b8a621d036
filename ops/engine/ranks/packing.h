#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/base/error.h"

namespace mxrec {

// Numbers and texts in a message. A number takes a byte for each seven of its bits.
inline void Pack(std::string& out, int64_t number) {
  auto rest = static_cast<uint64_t>(number);
  for (; rest >= 0x80; rest >>= 7) out.push_back(static_cast<char>(rest | 0x80));
  out.push_back(static_cast<char>(rest));
}

inline void Pack(std::string& out, std::string_view text) {
  Pack(out, static_cast<int64_t>(text.size()));
  out.append(text);
}

class Unpacker {
 public:
  explicit Unpacker(std::string_view packed) : rest_(packed) {}

  std::string_view Take(size_t size) {
    if (size > rest_.size()) {
      Fail(Code::kDataLoss, "A message is cut short. Run the same release on every rank.");
    }
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }
  int64_t Number() {
    uint64_t number = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<uint8_t>(Take(1)[0]);
      number |= uint64_t{byte & 0x7fu} << shift;
      if (byte < 0x80) break;
    }
    return static_cast<int64_t>(number);
  }
  std::string Text() { return std::string(Take(Number())); }
  bool is_empty() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

}  // namespace mxrec
