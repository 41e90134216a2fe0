#include "cpu/instruction_set.h"

#include <atomic>
#include <stdexcept>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace fused::cpu {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(kAvx512);
  }
  if (__builtin_cpu_supports("avx2")) sets.push_back(kAvx2);
#endif
  sets.push_back(kBaseline);
  return sets;
}

// GCC 12 and clang 14 have no name for Zen 5, which is AMD's family 26.
bool is_zen5() {
#ifdef __x86_64__
  unsigned signature = 0, unused;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == 26;
#else
  return false;
#endif
}

const std::vector<InstructionSet> available = detect();
std::atomic<const InstructionSet*> in_use = &available.front();

}  // namespace

// The long distance gains a tenth on Zen 5, and loses as much on Zen 4.
const int64_t prefetch_bytes = is_zen5() ? 2048 : 384;

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return in_use.load()->name; }

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : available) {
    if (name == set.name) return in_use.store(&set);
  }
  throw std::invalid_argument("this processor has no instruction set named '" + name + "'");
}

const InstructionSet& kernels() { return *in_use.load(); }

}  // namespace fused::cpu
