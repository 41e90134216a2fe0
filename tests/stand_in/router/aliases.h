// CPU tensors over the memory of CUDA tensors.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>

#include <unordered_map>

#include "runtime/runtime.h"

namespace stand_in {

using at::Tensor, c10::IValue, c10::Stack;

// An argument or a result, with `replace` applied to each tensor in it.
template <class Replace>
IValue map_tensors(const IValue& value, const Replace& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

template <class Visit>
void for_each_tensor(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const IValue& item : value.toListRef()) for_each_tensor(item, visit);
}

inline size_t bytes_spanned(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

inline void copy_bytes(const Tensor& on_cpu, void* device_address) {
  if (on_cpu.numel() == 0) return;
  memmove(host_view(device_address), on_cpu.data_ptr(), bytes_spanned(on_cpu));
}

inline void copy_lazy_flags(const Tensor& from, const Tensor& to) {
  to._set_conj(from.is_conj());
  to._set_neg(from.is_neg());
}

inline Tensor copy_to(c10::Device device, const Tensor& on_cpu) {
  Tensor copy =
      at::empty_strided(on_cpu.sizes(), on_cpu.strides(), on_cpu.options().device(device));
  copy_lazy_flags(on_cpu, copy);
  copy_bytes(on_cpu, copy.data_ptr());
  return copy;
}

// The aliases of one call. A tensor or storage that comes twice gets the same alias, so that the
// CPU kernel sees the overlap.
class Aliases {
 public:
  Stack of(const Stack& arguments) {
    Stack on_cpu;
    for (const IValue& argument : arguments) {
      if (argument.isDevice()) {
        on_cpu.emplace_back(c10::Device(at::kCPU));
      } else if (argument.isGenerator()) {
        on_cpu.emplace_back();
      } else {
        on_cpu.push_back(map_tensors(argument, [&](const Tensor& tensor) { return of(tensor); }));
      }
    }
    return on_cpu;
  }

  // Undefined unless `tensor` is one of these aliases.
  Tensor original_of(const Tensor& tensor) const {
    const auto found = originals_.find(tensor.unsafeGetTensorImpl());
    return found == originals_.end() ? Tensor() : found->second;
  }

  // A kernel may resize an `out` argument, which moves the alias to memory of its own.
  void copy_back_resized() const {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (const auto& [impl, original] : originals_) {
      const Tensor& alias = aliases_.at(original.unsafeGetTensorImpl());
      if (alias.sizes() == original.sizes() && alias.strides() == original.strides()) continue;
      original.resize_({static_cast<int64_t>(bytes_spanned(alias) / alias.itemsize())});
      original.as_strided_(alias.sizes(), alias.strides());
      copy_bytes(alias, original.data_ptr());
    }
  }

 private:
  Tensor of(const Tensor& tensor) {
    if (!tensor.is_cuda()) return tensor;
    Tensor& alias = aliases_[tensor.unsafeGetTensorImpl()];
    if (alias.defined()) return alias;
    alias = at::detail::make_tensor<c10::TensorImpl>(
        of(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                       tensor.storage_offset());
    copy_lazy_flags(tensor, alias);
    originals_[alias.unsafeGetTensorImpl()] = tensor;
    return alias;
  }

  c10::Storage of(const c10::Storage& storage) {
    c10::Storage& alias = storages_[storage.unsafeGetStorageImpl()];
    if (!alias) {
      alias = c10::Storage({}, storage.nbytes(), c10::DataPtr(host_view(storage.data()), at::kCPU),
                           c10::GetCPUAllocator(), /*resizable=*/true);
    }
    return alias;
  }

  std::unordered_map<c10::StorageImpl*, c10::Storage> storages_;
  std::unordered_map<c10::TensorImpl*, Tensor> aliases_, originals_;
};

}  // namespace stand_in
