#include "engine/math/instruction_sets.h"

namespace mxrec {

std::vector<InstructionSet> SupportedInstructionSets() {
  std::vector<InstructionSet> sets = {InstructionSet::kBaseline};
#if defined(__x86_64__)
  // Every CPU with AVX2 has the float16 conversions too.
  if (__builtin_cpu_supports("avx2")) sets.push_back(InstructionSet::kAvx2);
  if (__builtin_cpu_supports("avx512f")) sets.push_back(InstructionSet::kAvx512);
#endif
  return sets;
}

InstructionSet& ChosenInstructionSet() {
  static InstructionSet chosen = SupportedInstructionSets().back();
  return chosen;
}

}  // namespace mxrec
