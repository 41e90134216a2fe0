// Takes the place of csrc/cpu/avx512.cpp, which is slow to compile, in a build that never runs it.
#include "cpu/instruction_set.h"

// The priority puts this before the choice of instruction set, which is made at load time too.
[[gnu::init_priority(101)]] const fused::cpu::InstructionSet fused::cpu::kAvx512 = kBaseline;
