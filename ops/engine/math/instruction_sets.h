#pragma once

#include <vector>

namespace mxrec {

// The baseline is SSE2 on x86-64, and NEON on aarch64. No result depends on the choice.
enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// Those that this CPU has, ending with the best.
std::vector<InstructionSet> SupportedInstructionSets();

// The one that kernels use: the best, unless a test has changed it.
InstructionSet& ChosenInstructionSet();

}  // namespace mxrec
