#include "engine/table/config.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <limits>
#include <locale>
#include <map>

#include "engine/base/error.h"

namespace mxrec {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();

template <typename... Parts>
[[noreturn]] void Reject(const Parts&... parts) {
  Fail(Code::kInvalidArgument, "The graph's description of a table is not valid: ", parts...,
       ". The graph is damaged, or comes from a newer release of mx_rec.");
}

template <typename T>
T Number(const std::string& text) {
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());
  T value;
  if (!(stream >> value) || !stream.eof()) Reject("'", text, "' is not a number");
  return value;
}

// Paths and names have each special byte as a percent sign and two hexadecimal digits.
std::string Unescape(const std::string& text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      plain += text[i];
      continue;
    }
    const std::string digits = text.substr(i + 1, 2);
    if (digits.size() != 2 || digits.find_first_not_of("0123456789ABCDEF") != std::string::npos) {
      Reject("'", text, "' has a bad escape");
    }
    plain += static_cast<char>(std::stoi(digits, nullptr, 16));
    i += 2;
  }
  return plain;
}

std::vector<float> FloatsInBase64(std::string_view text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0, held = 0;
  for (char letter : text.substr(0, text.find_last_not_of('=') + 1)) {
    const size_t digit = kDigits.find(letter);
    if (digit == kDigits.npos) Reject("its sample is not base64");
    bits = bits << 6 | static_cast<uint32_t>(digit);
    if ((held += 6) >= 8) bytes += static_cast<char>(bits >> (held -= 8));
  }
  if (bytes.empty() || bytes.size() % sizeof(float) != 0) Reject("its sample is cut short");
  std::vector<float> floats(bytes.size() / sizeof(float));
  std::memcpy(floats.data(), bytes.data(), bytes.size());
  return floats;
}

using Setter = std::function<void(const std::string&)>;

template <typename T>
Setter Within(T* field, int64_t least, int64_t most) {
  return [=](const std::string& text) {
    const auto value = Number<int64_t>(text);
    if (value < least || value > most) Reject(value, " is not in [", least, ", ", most, "]");
    *field = static_cast<T>(value);
  };
}

template <typename T>
Setter Any(T* field) {
  return [=](const std::string& text) { *field = Number<T>(text); };
}

template <typename T>
Setter Each(std::vector<T>* list) {
  return [=](const std::string& text) { list->push_back(Number<T>(text)); };
}

Setter EachSlot(std::vector<Slot>* slots, bool row_wise) {
  return [=](const std::string& text) {
    const size_t space = text.find(' ');
    if (space == std::string::npos) Reject("slot '", text, "' has no initial value");
    slots->push_back(
        {Unescape(text.substr(0, space)), Number<float>(text.substr(space + 1)), row_wise});
  };
}

std::map<std::string, Setter> SettersOf(TableConfig& o, int& dim, DType& dtype,
                                        std::vector<Slot>& slots) {
  return {
      {"name", [&](const std::string& text) { o.name = Unescape(text); }},
      {"id", Any(&o.id)},
      {"revision", [](const std::string& text) { Number<int64_t>(text); }},  // See TableResource.
      {"dim", Within(&dim, 1, kMaxDim)},
      {"distribution", Within(&o.initializer.distribution, 0, 3)},
      {"center", Any(&o.initializer.center)},
      {"spread", Any(&o.initializer.spread)},
      {"constant", Each(&o.initializer.constant_row)},
      {"sample", [&](const std::string& text) { o.initializer.sample = FloatsInBase64(text); }},
      {"sampling", Within(&o.initializer.sampling, 0, 2)},
      {"seed", Any(&o.initializer.seed)},
      {"value_dtype", Within(&dtype, 0, 2)},
      {"slot", EachSlot(&slots, false)},
      {"row_wise_slot", EachSlot(&slots, true)},
      {"padding_key", Each(&o.padding_keys)},
      {"cache_rows", Within(&o.cache_rows, 1, kMaxRamRows)},
      {"cache_start_rows", Within(&o.cache_start_rows, 0, kMaxRamRows)},
      {"evicts_when_full", Within(&o.evicts_when_full, 0, 1)},
      {"keep_strings", Within(&o.keep_strings, 0, 1)},
      {"ddr_rows", Within(&o.ddr_rows, 0, kLargest / 2)},
      {"ssd_rows", Within(&o.ssd_rows, 0, kLargest / 2)},
      {"takes_saved_slots", Within(&o.takes_saved_slots, 0, 1)},
      {"unlimited", Within(&o.unlimited, 0, 1)},
      {"max_ram_bytes", Within(&o.max_ram_bytes, kOff, kLargest)},
      {"ssd_directory",
       [&](const std::string& text) { o.ssd_directories.push_back(Unescape(text)); }},
      {"access_threshold", Within(&o.access_threshold, kOff, kLargest)},
      {"eviction_threshold", Within(&o.eviction_threshold, kOff, kLargest)},
      {"count_per_occurrence", Within(&o.count_per_occurrence, 1, kLargest)},
      {"rec_sdk_admission", Within(&o.rec_sdk_admission, 0, 1)},
      {"reads_initial_rows", Within(&o.reads_initial_rows, 0, 1)},
      {"read_only", Within(&o.read_only, 0, 1)},
      {"max_increments", Within(&o.max_increments, 0, kLargest)},
      {"rank", Within(&o.rank, 0, 1 << 20)},
      {"ranks", Within(&o.ranks, 1, 1 << 20)},
      {"replicated", Within(&o.replicated, 0, 1)},
  };
}

}  // namespace

int64_t TableConfig::capacity() const {
  if (unlimited) return kLargest;
  return ddr_rows + ssd_rows > 0 ? ddr_rows + ssd_rows : cache_rows;
}

TableConfig ParseConfig(std::string_view text) {
  TableConfig config;
  int dim = 1;
  DType dtype = DType::kFloat32;
  std::vector<Slot> slots;
  const auto setters = SettersOf(config, dim, dtype, slots);
  std::istringstream lines{std::string(text)};
  std::string line;
  if (!std::getline(lines, line) || (line != "version=1" && line != "version=2")) {
    Reject("it does not start with version=1 or version=2");
  }
  while (std::getline(lines, line)) {
    const size_t equals = line.find('=');
    const auto setter = setters.find(line.substr(0, equals));
    if (equals == std::string::npos || setter == setters.end()) Reject("'", line, "' is unknown");
    setter->second(line.substr(equals + 1));
  }
  config.layout = RecordLayout(dim, dtype);
  for (const Slot& slot : slots)
    config.layout.AddSlot(slot.name, slot.initial_value, slot.row_wise);
  const size_t constants = config.initializer.constant_row.size();
  if (constants != 0 && constants != static_cast<size_t>(dim)) {
    Reject("it has ", constants, " constants for dim ", dim);
  }
  if (config.initializer.sample.size() % dim != 0) Reject("its sample is not whole rows");
  if (config.cache_start_rows > config.cache_rows) Reject("its cache starts beyond its size");
  if (config.rank >= config.ranks) Reject("rank ", config.rank, " of ", config.ranks);
  if (config.ssd_rows > 0 && config.ssd_directories.empty()) Reject("its SSD has no directory");
  std::sort(config.padding_keys.begin(), config.padding_keys.end());
  return config;
}

}  // namespace mxrec
