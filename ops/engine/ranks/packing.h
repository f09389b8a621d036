#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "engine/base/error.h"

namespace mxrec {

// Numbers and texts in a message. Both ends are the same build on the same kind of machine.
inline void Pack(std::string& out, int64_t number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof(number));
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
    int64_t number;
    std::memcpy(&number, Take(sizeof(number)).data(), sizeof(number));
    return number;
  }
  std::string Text() { return std::string(Take(Number())); }
  bool is_empty() const { return rest_.empty(); }

 private:
  std::string_view rest_;
};

}  // namespace mxrec
