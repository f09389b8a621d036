#pragma once

#include <cstddef>
#include <cstdint>

namespace mxrec {

// The CRC-32C (Castagnoli) of `data`. To continue a checksum, pass that of the bytes before as
// `crc`. Uses the processor's instruction where there is one.
uint32_t Crc32c(const void* data, size_t bytes, uint32_t crc = 0);

// The same without the instruction.
uint32_t PortableCrc32c(const void* data, size_t bytes, uint32_t crc = 0);

}  // namespace mxrec
