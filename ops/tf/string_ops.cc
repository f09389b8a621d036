// The ops of tables that keep their keys' strings. See engine/table/key_strings.h.

#include <algorithm>
#include <limits>

#include "engine/math/dedup.h"
#include "tf/string_output.h"

namespace mxrec::tf {
namespace {

// Each key once, grouped by the rank that owns it. `sizes` has the words for each rank.
void PackStrings(Context& context) {
  const Tensor keys = context.input(0), lengths = context.input(1), bytes = context.input(2);
  const int32_t ranks = context.input(3).scalar<int32_t>();
  lengths.ExpectSize(keys.size(), "the lengths of the keys' strings");
  if (ranks < 1) Fail(Code::kInvalidArgument, "Strings cannot go to ", ranks, " ranks.");
  thread_local Dedup dedup;
  std::vector<int32_t> numbers(keys.size());
  const Key* const all_keys = keys.data<Key>();
  const int32_t* const all_lengths = lengths.data<int32_t>();
  dedup.Begin(keys.size());
  dedup.Add(all_keys, keys.size(), numbers.data());
  std::vector<PackedStrings> by_owner(ranks);
  std::string_view rest(reinterpret_cast<const char*>(bytes.data<uint8_t>()), bytes.size());
  int32_t seen = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto length = static_cast<size_t>(all_lengths[i]);
    if (length > rest.size()) {
      Fail(Code::kInvalidArgument, "The keys' strings have fewer bytes than their lengths say.");
    }
    if (numbers[i] == seen) {
      ++seen;
      const Key key = all_keys[i];
      if (key != kNoKey) Pack(key, rest.substr(0, length), &by_owner[OwnerOf(key, ranks)]);
    }
    rest.remove_prefix(length);
  }
  int32_t* sizes = context.output<int32_t>(1, {ranks});
  int64_t total = 0;
  for (const PackedStrings& packed : by_owner) {
    *sizes++ = static_cast<int32_t>(packed.size());
    total += packed.size();
  }
  int64_t* words = context.output<int64_t>(0, {total});
  for (const PackedStrings& packed : by_owner)
    words = std::copy(packed.begin(), packed.end(), words);
}

// It gives `keys` as they are, for the fetch that must follow.
void OfferStrings(Context& context) {
  const auto table = context.table(0);
  const Tensor words = context.input(1);
  Table::Locked(*table).store().OfferStrings(words.data<int64_t>(), words.size());
  context.forward(0, context.input(2));
}

void AppendVarint(uint64_t value, std::string* out) {
  for (; value >= 0x80; value >>= 7) *out += static_cast<char>(value | 0x80);
  *out += static_cast<char>(value);
}

// A protocol buffer's field of the kind that has a length.
void AppendField(int number, std::string_view content, std::string* out) {
  AppendVarint(number << 3 | 2, out);
  AppendVarint(content.size(), out);
  *out += content;
}

const bool kStringOpsRegistered[] = {
    PureOp<PackStrings>("MxRecPackStrings",
                        {"keys: int64", "lengths: int32", "bytes: uint8", "ranks: int32"},
                        {"words: int64", "sizes: int32"}),
    StatefulOp<OfferStrings>("MxRecOfferStrings", {"handle: int64", "words: int64", "keys: int64"},
                             {"same_keys: int64"}),
};

}  // namespace

void OutputStrings(Context& context, int index, const Strings& strings, const std::string& table) {
  constexpr int kShapeField = 2, kDimField = 2, kStringField = 8;
  std::string proto = "\x08\x07", dim = "\x08", shape;  // The dtype is DT_STRING, and then a size.
  AppendVarint(strings.size(), &dim);
  AppendField(kDimField, dim, &shape);
  AppendField(kShapeField, shape, &proto);
  for (size_t i = 0; i < strings.size(); ++i) AppendField(kStringField, strings[i], &proto);
  if (proto.size() > static_cast<size_t>(std::numeric_limits<int32_t>::max()) - 1024) {
    Fail(Code::kResourceExhausted, "The strings of ", strings.size(), " keys of table '", table,
         "' take over 2 GiB. Save the table, and read it in parts with SavedTable.chunks().");
  }
  context.output_text(index, proto);
}

}  // namespace mxrec::tf
