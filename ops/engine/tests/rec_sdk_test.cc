#include <gtest/gtest.h>

#include <random>

#include "engine/base/error.h"
#include "engine/checkpoint/rec_sdk/model_index.h"

namespace mxrec::checkpoint::rec_sdk {
namespace {

const std::string kModelIndex =
    R"([{"timestamp": "1", "type": "base", "global_step": 0, "more": [{"a\"": null}, -1.5e3]},)"
    "\r\n"
    R"( {"global_step": 12, "type": "delta"}])";

TEST(CheckpointOfRecSdk, TheIndexGivesEachSaveInOrder) {
  const std::vector<IndexEntry> entries = ParseModelIndex("\xef\xbb\xbf" + kModelIndex, "index");
  ASSERT_EQ(entries.size(), 2u);
  EXPECT_TRUE(!entries[0].is_delta && entries[0].step == 0);
  EXPECT_TRUE(entries[1].is_delta && entries[1].step == 12);
}

TEST(CheckpointOfRecSdk, ADamagedIndexIsRefusedByName) {
  for (size_t length = 0; length < kModelIndex.size(); ++length) {
    EXPECT_THROW(ParseModelIndex(kModelIndex.substr(0, length), "index"), Error) << length;
  }
  EXPECT_THROW(ParseModelIndex("[{\"a\": " + std::string(1 << 20, '['), "index"), Error);
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text = kModelIndex;
    text[random() % text.size()] = static_cast<char>(random());
    try {
      EXPECT_EQ(ParseModelIndex(text, "index").size(), 2u) << text;
    } catch (const Error& error) {
      EXPECT_EQ(std::string(error.what()).rfind("'index' ", 0), 0u) << error.what();
    }
  }
}

}  // namespace
}  // namespace mxrec::checkpoint::rec_sdk
