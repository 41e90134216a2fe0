#include "bindings/lazy_flag.h"

#include <bit>

namespace fused::bindings {

namespace py = pybind11;

LazyFlag::LazyFlag(py::handle torch_module, const std::string& name, ImplAddress impl,
                   py::handle probe)
    : method_(torch_module.attr("Tensor").attr(("is_" + name).c_str())), impl_(impl) {
  const py::object set_flag =
      py::getattr(torch_module.attr("_C"), ("_set_" + name).c_str(), py::none());
  if (set_flag.is_none() || !impl.is_known()) return;

  // Word by word, so that nothing past the flag is ever read.
  constexpr size_t kSearched = 256;
  for (; word_offset_ < kSearched; word_offset_ += sizeof mask_) {
    set_flag(probe, false);
    const uintptr_t off = word_of(probe);
    set_flag(probe, true);
    const uintptr_t on = word_of(probe);
    if (on == off) continue;
    if (on > off && std::has_single_bit(on ^ off)) mask_ = on ^ off;
    return;
  }
}

}  // namespace fused::bindings
