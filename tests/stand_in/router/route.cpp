// Takes the place of an operator's CUDA kernel. The CPU kernel does the arithmetic, and the rest is
// as on a GPU: the checks of devices, the syncs, the generator and the capture.
#include <ATen/Context.h>
#include <c10/cuda/CUDAGuard.h>

#include "router/cpu_kernel.h"

namespace stand_in {
namespace {

// As Trait in operators.py.
enum Trait {
  kDryRuns = 1,
  kSyncs = 2,
  kSyncsOnMask = 4,
  kMixesDevices = 8,
  kRandom = 16,
  kCopies = 32,
};

// Where the arguments of a call are.
struct Placement {
  Placement(const c10::FunctionSchema& schema, const Stack& arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      if (arguments[i].isDevice() && !device) device = arguments[i].toDevice();
      for_each_tensor(arguments[i], [&](const Tensor& t) { add(t, alias && alias->isWrite()); });
    }
  }

  void add(const Tensor& tensor, bool is_written) {
    has_complex |= tensor.is_complex();
    if (tensor.is_cuda()) {
      if (!device) device = tensor.device();
      is_mixed |= tensor.device() != *device;
    } else {
      writes_cpu |= is_written;
      is_mixed |= is_written || tensor.dim() != 0;  // a CPU scalar is passed by value
    }
  }

  std::optional<c10::Device> device;
  bool is_mixed = false, writes_cpu = false, has_complex = false;
};

// Torch's own code makes a transfer with the right syncs, and knows that a zero tensor has no data.
bool is_transfer(const Tensor& to, const Tensor& from) {
  return !to.is_cuda() || !from.is_cuda() || from._is_zerotensor();
}

// The size of a mask's selection, and an index on the CPU, each cost a sync.
bool has_mask(const IValue& indices) {
  bool found = false;
  for_each_tensor(indices, [&](const Tensor& index) {
    found |= index.is_cpu() || index.scalar_type() == at::kBool;
  });
  return found;
}

// Advances the CUDA generator, so that its seed and its saved state decide what is drawn.
uint64_t draw_seed(const Stack& arguments, c10::Device device) {
  const auto given = std::ranges::find_if(arguments, &IValue::isGenerator);
  at::Generator generator = given != arguments.end() ? given->toGenerator()
                                                     : at::globalContext().defaultGenerator(device);
  generator.set_offset(generator.get_offset() + 4);  // torch takes only multiples of 4
  return generator.current_seed() * 1000003 + generator.get_offset();
}

class Route : public c10::OperatorKernel {
 public:
  Route(c10::SafeKernelFunction cuda_kernel, int traits)
      : cuda_kernel_(std::move(cuda_kernel)), traits_(traits) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const Stack arguments(stack->end() - op.schema().arguments().size(), stack->end());
    if (dry_run ||
        (has(kCopies) && is_transfer(arguments[0].toTensor(), arguments[1].toTensor()))) {
      return cuda_kernel_.callBoxed(op, keys, stack);
    }
    const Placement placement(op.schema(), arguments);
    // Torch compiles its complex kernels at run time, which needs a driver.
    if (has(kDryRuns) && !placement.writes_cpu && !placement.has_complex) {
      run_host_code(op, keys, arguments);
    } else {
      TORCH_CHECK(has(kMixesDevices) || !placement.is_mixed,
                  "Expected all tensors to be on the same device (stand-in), in ",
                  op.schema().name());
    }
    const c10::cuda::CUDAGuard guard(placement.device.value_or(c10::Device(at::kCUDA)));
    const Stack results = compute(op, arguments, guard.current_device());
    stack->resize(stack->size() - arguments.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  bool has(Trait trait) const { return traits_ & trait; }

  // Torch's CUDA code with its launches off, for the errors that it raises.
  void run_host_code(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack arguments) {
    dry_run = true;
    const auto end_dry_run = c10::make_scope_exit([] { dry_run = false; });
    try {
      cuda_kernel_.callBoxed(op, keys, &arguments);
    } catch (const c10::Error& error) {
      const bool wanted_the_driver = strstr(error.what_without_backtrace(), "dlsym");
      if (!wanted_the_driver) throw;
    }
  }

  Stack compute(const c10::OperatorHandle& op, const Stack& arguments, c10::Device device) {
    const Stream stream = torch_stream();
    if (has(kSyncs) || (has(kSyncsOnMask) && has_mask(arguments[1]))) {
      c10::cuda::stream_synchronize(stream);
    }
    const bool is_captured = is_capturing(stream);
    std::optional<uint64_t> seed;
    if (has(kRandom)) seed = is_captured ? 0 : draw_seed(arguments, device);

    Aliases aliases;
    Stack results = aliases.of(arguments);
    run_cpu_kernel(op, results, seed);
    aliases.copy_back_resized();
    std::vector<void*> targets;
    for (IValue& result : results) {
      result = map_tensors(result, [&](const Tensor& on_cpu) {
        const Tensor original = aliases.original_of(on_cpu);
        const Tensor on_device = original.defined() ? original : copy_to(device, on_cpu);
        targets.push_back(original.defined() ? nullptr : on_device.data_ptr());
        return on_device;
      });
    }
    const bool is_memcpy =
        has(kCopies) && arguments[0].toTensor().dtype() == arguments[1].toTensor().dtype();
    record(is_memcpy ? "Memcpy DtoD" : op.schema().name(), stream,
           is_captured ? replay_of(op, arguments, targets, has(kRandom)) : Work());
    return results;
  }

  c10::SafeKernelFunction cuda_kernel_;
  int traits_;
};

}  // namespace
}  // namespace stand_in

extern "C" void stand_in_route(const char* name, const char* overload, int traits) {
  using namespace stand_in;
  torch_stream = [] { return c10::cuda::getCurrentCUDAStream().stream(); };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::OperatorHandle op = dispatcher.findSchemaOrThrow(name, overload);
  auto route =
      std::make_unique<Route>(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA), traits);
  // The route lasts as long as its handle, which is never deleted.
  new auto(dispatcher.registerImpl(op.operator_name(), c10::DispatchKey::CUDA,
                                   c10::KernelFunction::makeFromBoxedFunctor(std::move(route)),
                                   std::nullopt, nullptr, "stand-in"));
}
