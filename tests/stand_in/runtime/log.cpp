// The names of launches, copies and waits, which profiler.py reads.
#include "runtime/internal.h"

using namespace stand_in;

namespace {

struct Log {
  bool is_on = false;
  std::string lines;
};

}  // namespace

void stand_in::log(const std::string& name, Stream stream) {
  const auto held = lock();
  if (!immortal<Log>().is_on) return;
  immortal<Log>().lines += name + '\t' + std::to_string(current_device()) + '\t' +
                           std::to_string(reinterpret_cast<uintptr_t>(stream)) + '\n';
}

extern "C" void stand_in_start_log() {
  const auto held = lock();
  immortal<Log>() = {true, ""};
}

// The text lasts until the log is started again.
extern "C" const char* stand_in_stop_log() {
  const auto held = lock();
  immortal<Log>().is_on = false;
  return immortal<Log>().lines.c_str();
}
