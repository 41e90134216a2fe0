// The choice of instruction set and prefetch distance, made at run time.
#pragma once

#include <string>
#include <vector>

#include "core/norm.h"
#include "cpu/vectorise.h"
#include "formats/blocks.h"

namespace fused::cpu {

// `size` elements of a task, from its element `first` on. The arrays point at that element.
struct Slice {
  Arrays arrays;
  OptionalState optional;
  int64_t first, size;
};

// The coefficients that a thread computed last in this step. Most tasks can use them again.
struct LastUpdate {
  const Task* made_for = nullptr;
  alignas(double) char bytes[128];

  bool suits(const Task& task) const {
    if (task.rule_state != nullptr) return made_for == &task;
    return made_for && made_for->settings == task.settings && made_for->kind == task.kind &&
           made_for->fresh == task.fresh && made_for->count.read() == task.count.read() &&
           made_for->optional->average_count.read() == task.optional->average_count.read();
  }
};

struct UpdateKernel {
  void (*run)(const Task*, const Slice*, LastUpdate*);
  int granule;  // a slice's size must be a multiple of this
  // Adds the terms of the slice's first `elements` to `sums`. Null for a rule without sums.
  void (*reduce)(const Task*, const Slice*, int64_t elements, LastUpdate*, double* sums);
};

struct InstructionSet {
  const char* name;
  UpdateKernel (*update)(Kind);
  double (*sum_of_squares)(Gradient, bool in_double);  // of whole blocks, up to kNormSpan
};

extern const InstructionSet kBaseline, kAvx2, kAvx512;

// Those that this processor has, widest first. The first is in use until another is chosen.
std::vector<std::string> instruction_sets();
std::string instruction_set();
void use_instruction_set(const std::string& name);

const InstructionSet& kernels();

}  // namespace fused::cpu
