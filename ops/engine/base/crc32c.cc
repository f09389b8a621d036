#include "engine/base/crc32c.h"

#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define MXREC_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#define MXREC_CRC_TARGET
#endif

namespace mxrec {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The file formats are little-endian.");

constexpr uint32_t kPolynomial = 0x82f63b78;

uint64_t Load64(const unsigned char* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
  return word;
}

// `after[z][b]` is the state that byte `b` leaves once `z` zero bytes have followed it.
struct ByteTables {
  uint32_t after[8][256] = {};

  constexpr ByteTables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t state = byte;
      for (auto& table : after) {
        for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? kPolynomial : 0);
        table[byte] = state;
      }
    }
  }
};
constexpr ByteTables kTables;

uint32_t TableStep(uint32_t state, unsigned char byte) {
  return (state >> 8) ^ kTables.after[0][(state ^ byte) & 0xff];
}

#ifdef MXREC_CRC_TARGET

#if defined(__x86_64__)
bool HasInstruction() { return __builtin_cpu_supports("sse4.2"); }
MXREC_CRC_TARGET inline uint64_t Step64(uint64_t state, uint64_t word) {
  return _mm_crc32_u64(state, word);
}
#else
bool HasInstruction() { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
inline uint64_t Step64(uint64_t state, uint64_t word) {
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
  return state;
}
#endif

// The instruction takes three cycles but can start every cycle, so long inputs run as three lanes.
constexpr size_t kLaneBytes = 1024;

// Advances a state over one lane of zeros. That is linear, so four look-ups do it.
struct LaneSkip {
  uint32_t part[4][256];

  MXREC_CRC_TARGET LaneSkip() {
    for (int position = 0; position < 4; ++position) {
      for (uint32_t byte = 0; byte < 256; ++byte) {
        uint64_t state = byte << 8 * position;
        for (size_t i = 0; i < kLaneBytes; i += 8) state = Step64(state, 0);
        part[position][byte] = state;
      }
    }
  }
  uint32_t operator()(uint32_t state) const {
    return part[0][state & 0xff] ^ part[1][state >> 8 & 0xff] ^ part[2][state >> 16 & 0xff] ^
           part[3][state >> 24];
  }
};

MXREC_CRC_TARGET uint32_t HardwareCrc32c(const void* data, size_t bytes, uint32_t crc) {
  const auto* next = static_cast<const unsigned char*>(data);
  uint64_t state = ~crc;
  for (; bytes >= 3 * kLaneBytes; bytes -= 3 * kLaneBytes, next += 3 * kLaneBytes) {
    static const LaneSkip skip;
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < kLaneBytes; i += 8) {
      state = Step64(state, Load64(next + i));
      second = Step64(second, Load64(next + kLaneBytes + i));
      third = Step64(third, Load64(next + 2 * kLaneBytes + i));
    }
    state = skip(skip(state) ^ second) ^ third;
  }
  for (; bytes >= 8; bytes -= 8, next += 8) state = Step64(state, Load64(next));
  for (; bytes > 0; --bytes) state = TableStep(state, *next++);
  return ~static_cast<uint32_t>(state);
}

#endif  // MXREC_CRC_TARGET

}  // namespace

uint32_t PortableCrc32c(const void* data, size_t bytes, uint32_t crc) {
  const auto* next = static_cast<const unsigned char*>(data);
  uint32_t state = ~crc;
  for (; bytes >= 8; bytes -= 8, next += 8) {
    const uint64_t word = Load64(next) ^ state;
    state = 0;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) state ^= kTables.after[7 - i][word >> 8 * i & 0xff];
  }
  for (; bytes > 0; --bytes) state = TableStep(state, *next++);
  return ~state;
}

uint32_t Crc32c(const void* data, size_t bytes, uint32_t crc) {
#ifdef MXREC_CRC_TARGET
  static const bool hardware = HasInstruction();
  if (hardware) return HardwareCrc32c(data, bytes, crc);
#endif
  return PortableCrc32c(data, bytes, crc);
}

}  // namespace mxrec
