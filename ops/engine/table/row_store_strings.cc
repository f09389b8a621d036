// The strings of a table that keeps them. See KeyStrings.

#include "engine/table/row_store.h"

namespace mxrec {

Strings RowStore::StringsOf(const Key* keys, size_t n) {
  return strings_ ? strings_->Of(keys, n) : Rows::StringsOf(keys, n);
}

void RowStore::KeepString(Key key, std::string_view text) {
  if (text.empty() || strings_->Has(key)) return;
  Location location;
  index_.FindAndSetDirty(&key, 1, &location);  // A string is saved with its record.
  if (location == kNowhere) return;
  is_touched_ = true;
  strings_->Put(key, text);
}

void RowStore::KeepStrings(const Key* keys, const Strings& strings) {
  for (size_t i = 0; strings_ && i < strings.size(); ++i) KeepString(keys[i], strings[i]);
}

void RowStore::KeepStrings(const int64_t* words, size_t n) {
  if (!strings_ || strings_->size() == size()) return;
  ForEachPacked(words, n, [&](Key key, std::string_view text) { KeepString(key, text); });
}

void RowStore::OfferStrings(const int64_t* words, size_t n) {
  if (!strings_) return;
  ForEachPacked(words, n, [](Key, std::string_view) {});  // So that a swap never finds it damaged.
  KeepStrings(words, n);
  strings_->Offer({words, words + n}, counters_.steps);
}

void RowStore::TakeOfferedStrings() {
  strings_->ForEachOffer([&](const PackedStrings& packed) {
    KeepStrings(packed.data(), packed.size());
    return strings_->size() < size();
  });
}

}  // namespace mxrec
