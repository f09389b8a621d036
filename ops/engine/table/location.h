#pragma once

#include <cstdint>

namespace mxrec {

// Where a key's record is: a tier, and a number within it. A record is in exactly one tier.
using Location = uint32_t;

constexpr Location kNowhere = ~Location{0};
constexpr Location kDdrBase = Location{1} << 30;
constexpr Location kSsdBase = Location{1} << 31;
constexpr uint32_t kMaxSsdRecords = kNowhere - kSsdBase;

constexpr bool InCache(Location location) { return location < kDdrBase; }
constexpr bool InDdr(Location location) { return location >= kDdrBase && location < kSsdBase; }
constexpr bool OnSsd(Location location) { return location >= kSsdBase && location != kNowhere; }

}  // namespace mxrec
