#include "engine/ranks/owners.h"

#include <limits>

#include "engine/base/error.h"
#include "engine/math/vector.h"

namespace mxrec {
namespace {

MXREC_VECTORIZED void FindOwners(const Key* keys, size_t n, uint32_t ranks, uint32_t* owners) {
  for (size_t i = 0; i < n; ++i) owners[i] = OwnerOf(keys[i], ranks);
}

}  // namespace

OwnerOrder::OwnerOrder(const Key* keys, size_t n, uint32_t ranks, size_t pad_to)
    : new_indices(n), sizes(ranks) {
  constexpr uint32_t kMostPasses = 3;
  constexpr size_t kMost = std::numeric_limits<int32_t>::max();
  if (ranks == 0 || n > kMost || pad_to > kMost / ranks) {
    Fail(Code::kInvalidArgument, "Cannot send ", n, " keys, padded to ", pad_to, ", to each of ",
         ranks, " ranks. Use a smaller batch or send_count.");
  }
  std::vector<uint32_t> owners(n);
  FindOwners(keys, n, ranks, owners.data());
  // Counting waits for memory at every key. Few ranks are quicker served by a pass each.
  if (ranks == 2) {
    int32_t seconds = 0;
    for (size_t i = 0; i < n; ++i) {
      const int32_t firsts = static_cast<int32_t>(i) - seconds, is_second = owners[i];
      new_indices[i] = firsts + ((seconds - firsts) & -is_second);
      seconds += is_second;
    }
    sizes = {static_cast<int32_t>(n) - seconds, seconds};
  } else if (ranks <= kMostPasses) {
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      int32_t count = 0;
      for (size_t i = 0; i < n; ++i) {
        const int32_t is_owner = owners[i] == rank;
        new_indices[i] |= count & -is_owner;
        count += is_owner;
      }
      sizes[rank] = count;
    }
  } else {
    for (size_t i = 0; i < n; ++i) new_indices[i] = sizes[owners[i]]++;
  }
  std::vector<int32_t> starts(ranks);
  for (uint32_t rank = 0; rank < ranks; ++rank) {
    if (pad_to != 0 && static_cast<size_t>(sizes[rank]) > pad_to) {
      Fail(Code::kInvalidArgument, "A batch has ", sizes[rank], " distinct keys for rank ", rank,
           ", and send_count allows ", pad_to, ". Raise send_count, or use use_dynamic=True.");
    }
    if (pad_to != 0) sizes[rank] = static_cast<int32_t>(pad_to);
    starts[rank] = static_cast<int32_t>(size);
    size += sizes[rank];
  }
  for (size_t i = 0; i < n; ++i) new_indices[i] += starts[owners[i]];
}

}  // namespace mxrec
