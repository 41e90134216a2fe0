// The wider instruction sets take minutes to compile, so the baseline goes under their names.
#include "cpu/instruction_set.h"

namespace fused::cpu {

// The priority puts these before the choice among them, which is made at load time too.
[[gnu::init_priority(101)]] const InstructionSet kAvx2 = kBaseline, kAvx512 = kBaseline;

}  // namespace fused::cpu
