// Seeded fuzzing of the checkpoint parsers. MXREC_FUZZ_SCALE multiplies the rounds.

#include <cstring>

#include "engine/base/crc32c.h"
#include "engine/checkpoint/reader.h"
#include "engine/checkpoint/table_writer.h"
#include "engine/checkpoint/tensor_index.h"
#include "engine/tests/saved_table.h"

namespace mxrec::checkpoint {
namespace {

// What TensorFlow 2.15 writes for the tensors "items:0", "items_2:0" and "w".
constexpr std::string_view kIndexHex =
    "00000608011a02080100070f6974656d733a300804120412020801280135052b28430504115f323a300804120412"
    "0208012001280135052b28430001117708041204120208012002280135052b2843000000000100000000f465296f"
    "000000000100000000c0f2a1b00001027800570000000001000000005d94e1fc5c08690e00000000000000000000"
    "000000000000000000000000000000000000000000000000000057fb808b247547db";

int Rounds(int usual) {
  const char* scale = std::getenv("MXREC_FUZZ_SCALE");
  return usual * (scale != nullptr ? std::atoi(scale) : 1);
}

std::string Mutated(std::string bytes, std::mt19937& random) {
  const char* const numbers[] = {"0",
                                 "1",
                                 "-1",
                                 "8192",
                                 "1048576",
                                 "4294967295",
                                 "1099511627776",
                                 "18446744073709551615",
                                 "-9223372036854775808",
                                 "%",
                                 "../x",
                                 "4",
                                 "float32",
                                 "bfloat16",
                                 "float16",
                                 "row_wise",
                                 "slot row_wise"};
  const uint32_t words[] = {0, 1, 2, 3, 1 << 15, 1 << 20, 1u << 31, ~0u};
  for (int edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t place = random() % bytes.size(), length = 1 + random() % 40;
    switch (random() % 7) {
      case 0:
        bytes[place] ^= 1 << random() % 8;
        break;
      case 1:
        bytes[place] = static_cast<char>(random());
        break;
      case 2:
        bytes.erase(place, random() % 2 ? length : bytes.size());
        break;
      case 3:
        bytes.insert(place, bytes.substr(random() % bytes.size(), length));
        break;
      case 4:
        bytes.replace(place / 4 * 4, 4, reinterpret_cast<const char*>(&words[random() % 8]), 4);
        break;
      default:
        const size_t start = std::min(bytes.find_first_of("= ", place), bytes.size() - 1) + 1;
        bytes.replace(start, bytes.find_first_of(" \n", start) - start,
                      numbers[random() % std::size(numbers)]);
    }
  }
  return bytes;
}

class CheckpointFuzz : public testing::Test {
 protected:
  CheckpointFuzz() {
    LiveTable table(LiveTable::Config());
    table.Train(KeyRange(0, 4), 0, &expected_);
    table.Train(KeyRange(4, 8), 4, &expected_);
    table.Save(prefix_);
    table.Train({3, 30}, 5, &expected_);
    table.Evict(5, &expected_);
    text_ = table.Save(prefix_);
    manifest_ = ParseManifest(text_, prefix_);
    testing::internal::CaptureStderr();
  }
  ~CheckpointFuzz() override { testing::internal::GetCapturedStderr(); }

  // Every reader takes the checkpoint, or throws an Error. Returns how many took it.
  int ReadEveryWay(const std::string& text) {
    const auto verify = [&] { Verify(folder_, ParseManifest(text, prefix_), [](uint64_t) {}); };
    return !ErrorOf(verify) + !ErrorOf([&] { writable_.Restore(prefix_, text).held(); }) +
           !ErrorOf([&] { read_only_.Restore(prefix_, text).held(); });
  }

  std::string PathOf(size_t segment) const {
    return folder_.PathOf(manifest_.FileName(manifest_.shards[0].segments[segment]));
  }

  const TemporaryDirectory directory_{FastTemporaryRoot()};
  const std::string prefix_ = directory_ / "model";
  const Folder folder_{prefix_, nullptr};
  LiveTable writable_{LiveTable::Config()}, read_only_{ReadOnly(LiveTable::Config())};
  Held expected_;
  std::string text_;
  Manifest manifest_;
  std::mt19937 random_{1};
};

TEST_F(CheckpointFuzz, Manifests) {
  int parsed = 0;
  for (int round = 0; round < Rounds(1500); ++round) {
    const std::string text = Mutated(text_, random_);
    ErrorOf([&] { CommitShards(prefix_, text, Mutated("steps 7\nmore 8\n", random_)); });
    if (ErrorOf([&] { ParseManifest(text, prefix_); })) continue;
    ++parsed;
    const std::string again = ParseManifest(text, prefix_).Text();
    ASSERT_EQ(ParseManifest(again, prefix_).Text(), again);
    ReadEveryWay(text);
  }
  EXPECT_GT(parsed, 50);
}

TEST_F(CheckpointFuzz, ManifestsOfSmallRecords) {
  Manifest schema{"items", 2, {"slot", "sum"}, false, {}, 1, {}};
  schema.dtype = DType::kBfloat16;
  schema.row_wise_slots = {"sum"};
  TableWriter writer(folder_, schema, 1, {{"updates", 9}});
  const Key keys[] = {3, 4};
  const float records[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
  writer.AddRecords(keys, AsBytes(records), 2);
  const std::string whole = writer.Close();
  ASSERT_EQ(ReadEveryWay(whole), 3);
  EXPECT_EQ(writable_.held().records.at(4), (std::vector<float>{6, 7, 8, 9}));
  const std::pair<std::string, std::string> mistakes[] = {
      {"version=4", "version=3"}, {"dtype=bfloat16\n", ""},
      {"bfloat16", "float32"},    {"bfloat16", "float64"},
      {" row_wise", ""},          {" row_wise", " "},
      {"slot=slot", "slot=sum"},  {"slot=slot", "slot=slot row_wise"}};
  for (const auto& [right, wrong] : mistakes) {
    EXPECT_EQ(ReadEveryWay(std::string(whole).replace(whole.find(right), right.size(), wrong)), 0)
        << wrong;
  }
  int parsed = 0;
  for (int round = 0; round < Rounds(1000); ++round) {
    const std::string text = Mutated(whole, random_);
    if (ErrorOf([&] { ParseManifest(text, prefix_); })) continue;
    ++parsed;
    const Manifest manifest = ParseManifest(text, prefix_);
    ASSERT_TRUE(ParseManifest(manifest.Text(), prefix_).HasSchemaOf(manifest));
    ASSERT_EQ(manifest.record_bytes(), manifest.Layout().record_bytes());
    ReadEveryWay(text);
  }
  EXPECT_GT(parsed, 20);
}

TEST_F(CheckpointFuzz, AnyDamageToAFileIsFound) {
  ASSERT_EQ(ReadEveryWay(text_), 3);
  for (size_t segment : {0, 1}) {
    const std::string whole = BytesOf(PathOf(segment));
    for (size_t round = 0; round < whole.size() + Rounds(50); ++round) {
      std::string damaged = round < whole.size() ? whole : Mutated(whole, random_);
      if (round < whole.size()) damaged[round] ^= 1 << round % 8;
      if (damaged == whole) continue;
      PutBytes(PathOf(segment), damaged);
      if (round % 8 == 0) {
        ASSERT_EQ(ReadEveryWay(text_), 0);
      }
      ASSERT_TRUE(
          Mentions(ErrorOf([&] { Verify(folder_, manifest_, [](uint64_t) {}); }), PathOf(segment)));
    }
    PutBytes(PathOf(segment), whole);
  }
  EXPECT_TRUE(writable_.held() == expected_);
  EXPECT_TRUE(read_only_.held() == RowsOf(expected_));
}

// Makes the checksums and `segment` agree with `bytes`, so that damage gets past them.
void Reseal(std::string* bytes, Segment* segment) {
  constexpr size_t kHeaderBytes = 24, kEntryBytes[] = {0, 8 + 4 * sizeof(float), 24, 8};
  *segment = {segment->id, bytes->size()};
  if (bytes->size() < kHeaderBytes) return;
  uint64_t* const counts[] = {nullptr, &segment->records, &segment->histories, &segment->removals};
  segment->checksum = Crc32c(bytes->data(), kHeaderBytes);
  for (size_t offset = kHeaderBytes; offset + 8 <= bytes->size();) {
    uint32_t header[2];
    std::memcpy(header, &(*bytes)[offset], 8);
    if (header[0] < 1 || header[0] > 3) return;
    *counts[header[0]] += header[1];
    const size_t length = 8 + header[1] * kEntryBytes[header[0]];
    if (offset + length + 4 > bytes->size()) return;
    segment->checksum = Crc32c(&(*bytes)[offset], length, segment->checksum);
    std::memcpy(&(*bytes)[offset + length], &segment->checksum, 4);
    offset += length + 4;
  }
}

TEST_F(CheckpointFuzz, FilesWhoseChecksumsAreRight) {
  int taken = 0;
  for (int round = 0; round < Rounds(300); ++round) {
    const size_t segment = round % 2;
    const std::string whole = BytesOf(PathOf(segment));
    std::string damaged = Mutated(whole, random_);
    Manifest manifest = manifest_;
    Reseal(&damaged, &manifest.shards[0].segments[segment]);
    PutBytes(PathOf(segment), damaged);
    taken += ReadEveryWay(manifest.Text()) == 3;
    PutBytes(PathOf(segment), whole);
  }
  EXPECT_GT(taken, 20);
}

TEST_F(CheckpointFuzz, TensorFlowsIndex) {
  std::string index;
  for (size_t i = 0; i < kIndexHex.size(); i += 2) {
    index += static_cast<char>(std::stoi(std::string(kIndexHex.substr(i, 2)), nullptr, 16));
  }
  for (const char* name : {"items:0", "items_2:0", "w"}) EXPECT_EQ(IndexLists(index, name), true);
  for (const char* name : {"a", "items", "items_1:0", "z"})
    EXPECT_EQ(IndexLists(index, name), false);

  // The first block ends where its checksum is found.
  const auto checksum = [](const std::string& bytes, size_t end) {
    const uint32_t crc = Crc32c(bytes.data(), end), masked = (crc >> 15 | crc << 17) + 0xa282ead8;
    return std::string(reinterpret_cast<const char*>(&masked), 4);
  };
  size_t end = 1;
  while (index.substr(end, 4) != checksum(index, end)) ++end;
  for (int round = 0; round < Rounds(1500); ++round) {
    std::string damaged = Mutated(index, random_);
    IndexLists(damaged, "w");
    if (damaged.size() != index.size()) continue;
    IndexLists(damaged.replace(end, 4, checksum(damaged, end)), "w");
  }
  for (size_t place = 0; place < end; ++place) {
    std::string damaged = index;
    damaged[place] ^= 1;
    ASSERT_EQ(IndexLists(damaged, "w"), std::nullopt);
  }
}

}  // namespace
}  // namespace mxrec::checkpoint
