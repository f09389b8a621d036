#include "engine/staged/spec.h"

#include <charconv>
#include <map>
#include <sstream>

#include "engine/device/padding.h"

namespace mxrec::staged {
namespace {

constexpr size_t kChannelCapacity = 8;

template <typename... Parts>
[[noreturn]] void RejectSpec(const Parts&... parts) {
  Fail(Code::kInvalidArgument, "The graph's description of a planner is not valid: ", parts...,
       ". The graph is damaged, or comes from another release of mx_rec.");
}

int64_t IntegerIn(const std::string& text, int64_t least) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least ||
      value > INT32_MAX) {
    RejectSpec("'", text, "' is not an int32 of at least ", least);
  }
  return value;
}

std::vector<int64_t> IntegersIn(const std::string& text, int64_t least) {
  std::vector<int64_t> values;
  std::istringstream words(text);
  for (std::string word; words >> word;) values.push_back(IntegerIn(word, least));
  return values;
}

}  // namespace

std::shared_ptr<channels::Channel> PlannerSpec::Open(const std::string& suffix,
                                                     channels::Direction direction, int64_t scope,
                                                     bool has_records) const {
  return channels::OpenChannel({transport, prefix + "_" + suffix, direction, kChannelCapacity,
                                device, scope, has_records && shared_memory});
}

void PlannerSpec::Send(channels::Channel& channel, const channels::Message& message) const {
  if (channel.Send(message, timeout)) return;
  Fail(Code::kDeadlineExceeded, "A channel of planner '", prefix, "' stayed full for ",
       timeout.count() / 1000.0, " s. The device has stalled: see its log.");
}

PlannerSpec ParsePlannerSpec(const std::string& text) {
  std::map<std::string, std::string> fields;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const size_t equals = line.find('=');
    if (equals == line.npos) RejectSpec("'", line, "' has no value");
    fields[line.substr(0, equals)] = line.substr(equals + 1);
  }
  const auto take = [&](const char* name) {
    auto field = fields.extract(name);
    if (!field) RejectSpec("it has no ", name);
    return field.mapped();
  };
  const auto is_second = [&](const char* name, const char* first, const char* second) {
    const std::string value = take(name);
    if (value != first && value != second) RejectSpec("its ", name, " is '", value, "'");
    return value == second;
  };
  if (const std::string version = take("version"); version != "1") {
    RejectSpec("its version is ", version);
  }
  PlannerSpec spec;
  spec.prefix = take("prefix");
  if (is_second("mode", "victims", "mirror")) spec.mode = Mode::kMirror;
  spec.sizes = IntegersIn(take("sizes"), kPowerOfTwo);
  if (is_second("transport", "process", "acltdt")) spec.transport = channels::Transport::kAcltdt;
  spec.shared_memory = is_second("shared_memory", "0", "1");
  spec.device = static_cast<int32_t>(IntegerIn(take("device"), 0));
  spec.timeout = channels::Timeout(IntegerIn(take("timeout_ms"), 1));
  spec.writes_through = is_second("writes_through", "0", "1");
  if (fields.count("exchanges") != 0) {
    spec.peers = {take("exchanges"), IntegersIn(take("own_sizes"), kPowerOfTwo),
                  IntegersIn(take("pad_to"), Peers::kToAll)};
    if (spec.peers->own_sizes.size() != spec.sizes.size() ||
        spec.peers->pad_to.size() != spec.sizes.size()) {
      RejectSpec("its lists differ in length");
    }
  }
  if (!fields.empty()) RejectSpec("it has an unknown ", fields.begin()->first);
  return spec;
}

}  // namespace mxrec::staged
