#include "engine/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <locale>
#include <set>

#include "engine/base/error.h"
#include "engine/table/config.h"

namespace mxrec::checkpoint {
namespace {

constexpr std::string_view kFirstLine = "format=mx_rec.table";
constexpr std::string_view kExtension = ".rows";
constexpr std::string_view kHexDigits = "0123456789abcdef";
constexpr char kIdOffset[] = "id_offset";  // It is written as a state, which any release can read.
constexpr std::string_view kRowWise = " row_wise";
constexpr size_t kIdDigits = 16;
constexpr uint32_t kMaxShards = 1 << 20;
constexpr uint64_t kMaxCount = uint64_t{1} << 40;

bool IsPlain(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
         c == '.';
}

std::string Hex(uint64_t value, size_t digits) {
  std::string text(digits, '0');
  for (size_t i = digits; i-- > 0; value >>= 4) text[i] = kHexDigits[value & 15];
  return text;
}

std::string Escape(std::string_view text) {
  std::string escaped;
  for (char c : text) {
    escaped += IsPlain(c) ? std::string(1, c) : "%" + Hex(static_cast<uint8_t>(c), 2);
  }
  return escaped;
}

// Takes the text up to `separator` off the front of `rest`.
std::string_view Cut(std::string_view* rest, char separator) {
  const std::string_view front = rest->substr(0, rest->find(separator));
  rest->remove_prefix(std::min(rest->size(), front.size() + 1));
  return front;
}

class Parser {
 public:
  Parser(std::string_view text, const std::string& prefix) : rest_(text), prefix_(prefix) {}

  bool done() const { return rest_.empty(); }

  Manifest ReadManifest() {
    if (Cut(&rest_, '\n') != kFirstLine) Reject("it does not start with ", kFirstLine);
    const auto version = Number<int>(Expect("version"));
    if (version < 1 || version > kManifestVersionWithSmallRecords) {
      Fail(Code::kFailedPrecondition, "A table in checkpoint '", prefix_, "' has format version ",
           version, ", and this release of mx_rec reads up to ", kManifestVersionWithSmallRecords,
           ". Upgrade mx_rec.");
    }
    Manifest manifest;
    manifest.version = version;
    manifest.name = Expect("name");
    if (!IsTableName(manifest.name)) Reject("'", Shown(manifest.name), "' is not a table's name");
    manifest.dim = Within(Expect("dim"), 1, kMaxDim);
    if (version >= 2) {
      manifest.key_type = KeyTypeNamed(Expect("key_type"));
      if (version >= 3) manifest.has_strings = Within(Expect("strings"), 0, 1);
      if (version >= 4) manifest.dtype = ReadDType(Expect("dtype"));
      if (const auto layout = Accept("layout")) {
        if (*layout != "rec_sdk") Reject("'", Shown(*layout), "' is not a layout");
        manifest.is_of_rec_sdk = true;
      }
    }
    std::set<std::string> slots;
    while (const auto line = Accept("slot")) {
      const std::string_view slot = line->substr(0, line->find(' '));
      if (!slots.insert(manifest.slots.emplace_back(Unescape(slot))).second) {
        Reject("two slots are named ", Shown(slot));
      }
      if (slot != *line) {
        if (version < 4 || line->substr(slot.size()) != kRowWise) {
          Reject("'", Shown(*line), "' is not a slot");
        }
        manifest.row_wise_slots.insert(manifest.slots.back());
      }
      if (manifest.record_bytes() > kMaxRecordBytes) Reject("it has too many slots");
    }
    if (const auto line = Accept("variable")) {
      if (manifest.dtype != DType::kFloat32) Reject("only a float32 variable can be read");
      manifest.variable = ReadVariable(*line, manifest.slots.size());
    }
    manifest.has_history = Within(Expect("history"), 0, 1);
    while (const auto counter = Accept("counter")) ReadCounter(*counter, &manifest.counters);
    manifest.shard_count = Within<uint32_t>(Expect("shards"), 0, kMaxShards);
    while (const auto number = Accept("shard")) {
      if (manifest.shard_count == 0) Reject("it has a shard and counts none");
      manifest.shards.push_back(ReadShard(Within<uint32_t>(*number, 0, manifest.shard_count - 1),
                                          manifest.record_bytes()));
    }
    if (Expect("end") != manifest.name) Reject("it does not end with its name");
    return manifest;
  }

  SavedCounters ReadCounters() {
    SavedCounters counters;
    while (!done()) ReadCounter(Cut(&rest_, '\n'), &counters);
    return counters;
  }

  template <typename... Parts>
  [[noreturn]] void Reject(const Parts&... parts) const {
    Fail(Code::kDataLoss, "A table's entry in checkpoint '", prefix_, "' is damaged: ", parts...,
         ". Restore from another checkpoint.");
  }

 private:
  static std::string Shown(std::string_view text) { return Escape(text.substr(0, 100)); }

  KeyType KeyTypeNamed(std::string_view name) const {
    const auto* found = std::find(std::begin(kKeyTypeNames), std::end(kKeyTypeNames), name);
    if (found == std::end(kKeyTypeNames)) Reject("'", Shown(name), "' is not a type of key");
    return static_cast<KeyType>(found - kKeyTypeNames);
  }

  DType ReadDType(std::string_view name) const {
    const std::optional<DType> dtype = DTypeCalled(name);
    if (!dtype) Reject("'", Shown(name), "' is not a type of weight");
    return *dtype;
  }

  SavedVariable ReadVariable(std::string_view line, size_t slots) {
    SavedVariable variable;
    variable.total_rows = Within<uint64_t>(Cut(&line, ' '), 1, UINT64_MAX);
    variable.first_row = Within<uint64_t>(Cut(&line, ' '), 0, variable.total_rows - 1);
    variable.rows = Within<uint64_t>(line, 1, variable.total_rows - variable.first_row);
    for (size_t f = 0; f <= slots; ++f) variable.tensors.push_back(Unescape(Expect("tensor")));
    return variable;
  }

  Shard ReadShard(uint32_t number, size_t record_bytes) {
    Shard shard;
    shard.number = number;
    shard.keys = Within<uint64_t>(Expect("keys"), 0, kMaxCount);
    if (const auto clock = Accept("clock")) shard.clock = Number<int64_t>(*clock);
    if (const auto seed = Accept("seed")) shard.seed = Number<uint64_t>(*seed);
    while (const auto line = Accept("state")) ReadCounter(*line, &shard.state);
    if (const auto offset = shard.state.extract(kIdOffset)) shard.id_offset = offset.mapped();
    uint64_t records = 0;
    for (std::optional line = Expect("file"); line; line = Accept("file")) {
      Segment& segment = shard.segments.emplace_back();
      segment.id = Number<uint64_t>(Cut(&*line, ' '), 16);
      segment.bytes = Number<uint64_t>(Cut(&*line, ' '));
      segment.records = Within<uint64_t>(Cut(&*line, ' '), 0, kMaxCount);
      segment.histories = Within<uint64_t>(Cut(&*line, ' '), 0, kMaxCount);
      segment.removals = Within<uint64_t>(Cut(&*line, ' '), 0, kMaxCount);
      segment.checksum = Number<uint32_t>(*line, 16);
      if (segment.records > segment.bytes / (sizeof(Key) + record_bytes)) {
        Reject(segment.records, " rows do not fit in ", segment.bytes, " bytes");
      }
      records += segment.records;
    }
    if (shard.keys > records) Reject("it counts ", shard.keys, " keys and ", records, " rows");
    return shard;
  }

  void ReadCounter(std::string_view line, SavedCounters* counters) const {
    const std::string name = Unescape(Cut(&line, ' '));
    (*counters)[name] = Number<int64_t>(line);
  }

  // The next line's value, if the line has this name.
  std::optional<std::string_view> Accept(std::string_view name) {
    if (rest_.size() <= name.size() || rest_.substr(0, name.size()) != name ||
        rest_[name.size()] != '=') {
      return std::nullopt;
    }
    return Cut(&rest_, '\n').substr(name.size() + 1);
  }

  std::string_view Expect(std::string_view name) {
    const auto value = Accept(name);
    if (!value) Reject("'", name, "' is missing");
    return *value;
  }

  template <typename T>
  T Number(std::string_view text, int base = 10) const {
    T value{};
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value, base);
    if (error != std::errc() || stop != end) Reject("'", Shown(text), "' is not a number");
    return value;
  }

  template <typename T>
  T Within(std::string_view text, T least, T most) const {
    const T value = Number<T>(text);
    if (value < least || value > most) Reject(value, " is not in [", least, ", ", most, "]");
    return value;
  }

  std::string Unescape(std::string_view text) const {
    std::string plain;
    for (size_t i = 0; i < text.size(); ++i) {
      if (IsPlain(text[i])) {
        plain += text[i];
      } else if (text[i] == '%' && i + 2 < text.size()) {
        plain += static_cast<char>(Number<uint8_t>(text.substr(i + 1, 2), 16));
        i += 2;
      } else {
        Reject("'", Shown(text), "' is not a name");
      }
    }
    return plain;
  }

  std::string_view rest_;
  const std::string& prefix_;
};

}  // namespace

RecordLayout Manifest::Layout(DType weights,
                              const std::map<std::string, float>& initial_values) const {
  RecordLayout layout(dim, weights);
  for (const std::string& slot : slots) {
    const auto known = initial_values.find(slot);
    layout.AddSlot(slot, known == initial_values.end() ? 0 : known->second,
                   row_wise_slots.count(slot) != 0);
  }
  return layout;
}

bool Manifest::HasSchemaOf(const Manifest& other) const {
  return name == other.name && dim == other.dim && slots == other.slots && dtype == other.dtype &&
         row_wise_slots == other.row_wise_slots && has_history == other.has_history &&
         has_strings == other.has_strings && shard_count == other.shard_count;
}

std::string Manifest::FileName(const Segment& segment) const {
  return name + "-" + Hex(segment.id, kIdDigits) + std::string(kExtension);
}

std::string Manifest::Text() const {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  const int written = has_small_records() ? kManifestVersionWithSmallRecords
                      : has_strings       ? kManifestVersionWithStrings
                                          : kManifestVersion;
  text << kFirstLine << "\nversion=" << written;
  text << "\nname=" << name << "\ndim=" << dim;
  text << "\nkey_type=" << kKeyTypeNames[static_cast<int>(key_type)];
  if (written >= 3) text << "\nstrings=" << has_strings;
  if (written >= 4) text << "\ndtype=" << NameOf(dtype);
  if (is_of_rec_sdk) text << "\nlayout=rec_sdk";
  for (const std::string& slot : slots) {
    text << "\nslot=" << Escape(slot) << (row_wise_slots.count(slot) != 0 ? kRowWise : "");
  }
  if (variable) {
    text << "\nvariable=" << variable->total_rows << ' ' << variable->first_row << ' '
         << variable->rows;
    for (const std::string& tensor : variable->tensors) text << "\ntensor=" << Escape(tensor);
  }
  text << "\nhistory=" << has_history;
  for (const auto& [counter, value] : counters) {
    text << "\ncounter=" << Escape(counter) << ' ' << value;
  }
  text << "\nshards=" << shard_count;
  for (const Shard& shard : shards) {
    text << "\nshard=" << shard.number << "\nkeys=" << shard.keys;
    if (shard.clock != kNoTime) text << "\nclock=" << shard.clock;
    if (shard.seed) text << "\nseed=" << *shard.seed;
    for (const auto& [what, value] : shard.state)
      text << "\nstate=" << Escape(what) << ' ' << value;
    if (shard.id_offset != 0) {
      text << "\nstate=" << kIdOffset << ' ' << static_cast<int64_t>(shard.id_offset);
    }
    for (const Segment& s : shard.segments) {
      text << "\nfile=" << Hex(s.id, kIdDigits) << ' ' << s.bytes << ' ' << s.records << ' '
           << s.histories << ' ' << s.removals << ' ' << Hex(s.checksum, 8);
    }
  }
  text << "\nend=" << name << '\n';
  return text.str();
}

TableState Manifest::State() const {
  TableState largest;
  for (const Shard& shard : shards) {
    for (const auto& [what, value] : shard.state) {
      largest[what] = std::max(value, ValueIn(largest, what.c_str(), value));
    }
  }
  return largest;
}

uint64_t Shard::RowsId() const {
  uint64_t id = id_offset;
  for (const Segment& segment : segments) id += segment.id;
  return id;
}

uint64_t Manifest::RowsId() const {
  uint64_t id = 0;
  for (const Shard& shard : shards) id += shard.RowsId();
  return id;
}

Manifest ParseManifest(std::string_view text, const std::string& prefix) {
  Parser parser(text, prefix);
  Manifest manifest = parser.ReadManifest();
  if (!parser.done()) parser.Reject("text follows its end");
  for (uint32_t i = 0; i < manifest.shard_count || i < manifest.shards.size(); ++i) {
    if (i >= manifest.shards.size() || manifest.shards[i].number != i) {
      parser.Reject("it does not list each of its ", manifest.shard_count, " shards once");
    }
  }
  return manifest;
}

std::vector<Manifest> ParseParts(std::string_view text, const std::string& prefix) {
  std::vector<Manifest> parts;
  for (Parser parser(text, prefix); !parser.done();) parts.push_back(parser.ReadManifest());
  return parts;
}

SavedCounters ParseCounters(std::string_view text, const std::string& prefix) {
  return Parser(text, prefix).ReadCounters();
}

std::string WithKeyType(std::string_view text, const std::string& prefix, const std::string& table,
                        KeyType type) {
  Manifest manifest = ParseManifest(text, prefix);
  if (manifest.key_type != KeyType::kUnknown && manifest.key_type != type) {
    Fail(Code::kFailedPrecondition, "Table '", table, "' has ",
         kKeyTypeNames[static_cast<int>(type)], " keys, and '", manifest.name, "' in checkpoint '",
         prefix, "' has ", kKeyTypeNames[static_cast<int>(manifest.key_type)],
         " keys, so no key would find its row. Create the table with key_dtype=",
         type == KeyType::kString ? "tf.int64" : "tf.string",
         ", or give it a new name and start it afresh.");
  }
  manifest.key_type = type;
  return manifest.Text();
}

std::optional<DType> DTypeCalled(std::string_view name) {
  for (const DType dtype : {DType::kFloat32, DType::kBfloat16, DType::kFloat16}) {
    if (name == NameOf(dtype)) return dtype;
  }
  return std::nullopt;
}

bool IsTableName(std::string_view name) {
  return !name.empty() && name.size() <= 100 && std::all_of(name.begin(), name.end(), IsPlain);
}

std::optional<std::string> TableOfFile(std::string_view file_name) {
  const std::string_view table = Cut(&file_name, '-');
  if (!IsTableName(table) || file_name.find_first_not_of(kHexDigits) != kIdDigits ||
      file_name.substr(kIdDigits) != kExtension) {
    return std::nullopt;
  }
  return std::string(table);
}

}  // namespace mxrec::checkpoint
