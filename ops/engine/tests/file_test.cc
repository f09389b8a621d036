#include "engine/base/crc32c.h"
#include "engine/tests/checked_store.h"

namespace mxrec {
namespace {

TEST(Crc32c, MatchesTheStandardAtEveryLength) {
  EXPECT_EQ(Crc32c("123456789", 9), 0xe3069283);
  EXPECT_EQ(PortableCrc32c("123456789", 9), 0xe3069283);
  std::mt19937 random(0);
  std::vector<unsigned char> bytes(10'000);
  for (unsigned char& byte : bytes) byte = random();
  for (size_t length = 0; length < bytes.size(); length += 1 + length / 16) {
    const uint32_t whole = PortableCrc32c(&bytes[1], length);
    const size_t cut = length / 3;
    EXPECT_EQ(Crc32c(&bytes[1], length), whole);
    EXPECT_EQ(Crc32c(&bytes[1 + cut], length - cut, Crc32c(&bytes[1], cut)), whole);
  }
}

TEST(File, ErrorsHaveACodeAndNameThePath) {
  const TemporaryDirectory root;
  FaultyFileSystem system;
  const auto file = system.Create(root / "file");
  const auto expect = [&](Code code, auto action) {
    const std::optional<Error> error = ErrorOf(action);
    EXPECT_EQ(error.value().code(), code);
    EXPECT_TRUE(Mentions(error, root.path()));
  };
  char bytes[8] = {};
  expect(Code::kNotFound, [&] { system.OpenToRead(root / "missing"); });
  expect(Code::kFailedPrecondition, [&] { system.OpenToRead(root.path()); });
  expect(Code::kFailedPrecondition, [&] { system.Create(root / "file"); });
  expect(Code::kFailedPrecondition, [&] { system.MakeDirectories(root / "file/below"); });
  expect(Code::kDataLoss, [&] { file->Read(0, bytes, sizeof bytes); });
  system.FillAfter(0);
  expect(Code::kResourceExhausted, [&] { file->Write(0, bytes, sizeof bytes); });
}

TEST(File, ALockLastsUntilTheFileIsClosed) {
  const TemporaryDirectory root;
  FileSystem& system = FileSystem::OrReal(nullptr);
  auto first = system.Create(root / "file");
  const auto second = system.OpenToRead(root / "file");
  EXPECT_TRUE(first->TryLock());
  EXPECT_FALSE(second->TryLock());
  first = nullptr;
  EXPECT_TRUE(second->TryLock());
  EXPECT_TRUE(second->IsStillAtPath());
  system.Remove(root / "file");
  EXPECT_FALSE(second->IsStillAtPath());
}

}  // namespace
}  // namespace mxrec
