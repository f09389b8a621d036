#include "engine/checkpoint/rec_sdk/model_index.h"

#include <algorithm>

#include "engine/checkpoint/rec_sdk/files.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

// Reads a JSON list of objects, and passes over the fields that it has no use for.
class IndexParser {
 public:
  IndexParser(std::string_view text, const std::string& path) : text_(text), path_(path) {}

  std::vector<IndexEntry> Read() {
    if (text_.substr(0, 4).find('\0') != std::string_view::npos) {
      Fail(Code::kDataLoss, "'", path_, "' is not UTF-8 text. If it is UTF-16, save it as UTF-8.");
    }
    if (text_.substr(0, 3) == "\xef\xbb\xbf") at_ = 3;
    std::vector<IndexEntry> entries;
    Items('[', ']', [&] { entries.push_back(Entry()); });
    SkipSpace();
    if (at_ != text_.size()) Reject("text follows the list");
    return entries;
  }

 private:
  IndexEntry Entry() {
    std::optional<std::string_view> type, step;
    Items('{', '}', [&] {
      const std::string_view name = Text();
      Expect(':');
      const std::string_view value = Value(0);
      if (name == "type") type = value;
      if (name == "global_step") step = value;
    });
    if (type != "base" && type != "delta") Reject("a save's type must be \"base\" or \"delta\"");
    const std::optional<uint64_t> number = NumberBetween("", step.value_or(""));
    if (!number) Reject("a save's global_step must be a whole number");
    return {type == "delta", *number};
  }

  // Empty for a list or an object.
  std::string_view Value(int depth) {
    if (depth > 32) Reject("it is nested too deeply");
    if (Sees('"')) return Text();
    if (Sees('[')) return Items('[', ']', [&] { Value(depth + 1); }), "";
    if (Sees('{')) return Items('{', '}', [&] { Text(), Expect(':'), Value(depth + 1); }), "";
    const size_t start = at_;
    at_ = std::min(text_.size(), text_.find_first_not_of("0123456789+-.Eaeflnrstu", at_));
    if (at_ == start) Reject("a value is missing");
    return text_.substr(start, at_ - start);
  }

  // Escapes stay as they are.
  std::string_view Text() {
    Expect('"');
    for (const size_t start = at_; at_ < text_.size(); at_ += text_[at_] == '\\' ? 2 : 1) {
      if (text_[at_] == '"') return text_.substr(start, at_++ - start);
    }
    Reject("it ends inside a string");
  }

  template <typename ReadItem>
  void Items(char open, char close, ReadItem read_item) {
    Expect(open);
    if (Accept(close)) return;
    do read_item();
    while (Accept(','));
    Expect(close);
  }

  void SkipSpace() { at_ = std::min(text_.size(), text_.find_first_not_of(" \t\r\n", at_)); }
  bool Sees(char c) { return SkipSpace(), at_ < text_.size() && text_[at_] == c; }
  bool Accept(char c) { return Sees(c) && ++at_; }
  void Expect(char c) {
    if (!Accept(c)) Reject("'", c, "' is missing", at_ == text_.size() ? " at its end" : "");
  }

  template <typename... Parts>
  [[noreturn]] void Reject(const Parts&... parts) const {
    const std::string_view before = text_.substr(0, at_);
    Damaged(path_, "is not a JSON list of saves: at line ",
            1 + std::count(before.begin(), before.end(), '\n'), ", ", parts...);
  }

  std::string_view text_;
  const std::string& path_;
  size_t at_ = 0;
};

}  // namespace

std::vector<IndexEntry> ParseModelIndex(std::string_view text, const std::string& path) {
  return IndexParser(text, path).Read();
}

}  // namespace mxrec::checkpoint::rec_sdk
