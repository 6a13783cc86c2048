// One boxed kernel for every CUDA operator. It checks the arguments as the real kernel would, views the device's
// memory as CPU tensors, and runs the CPU's kernel.
#include "tensors.h"
// After tensors.h, which asks for the small headers.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/native/ForeachUtils.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include "emulator.h"
#include "flops.h"
#include "skipping.h"

namespace emu {
namespace {

// How a real kernel differs from the CPU's. cuda_emulator/operators.py explains each, and says which operator has it.
struct Traits {
  std::string names;
  bool has(const std::string& name) const { return (" " + names + " ").find(" " + name + " ") != std::string::npos; }

  bool takes_host_scalars = has("takes_host_scalars");
  bool synchronizes = has("synchronizes");
  bool random = has("random");
  bool nondeterministic = has("nondeterministic");
  bool indexes = has("indexes");
  bool mixes_devices = has("mixes_devices");
  bool writes_undeclared = has("writes_undeclared");
  bool no_integers = has("no_integers");
  bool one_dtype = has("one_dtype");
  bool one_layout = has("one_layout");
  bool seeds_on_host = has("seeds_on_host");
  bool sums_in_float = has("sums_in_float");
  bool not_in_the_wheel = has("not_in_the_wheel");
};

thread_local uint64_t launch_seed;

// A captured launch reads the generator's state from the device, at each replay.
uint64_t seed_of(const at::PhiloxCudaState& state) {
  uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
  uint64_t offset = state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
  return (seed * 0x9e3779b97f4a7c15 + offset) * 0xbf58476d1ce4e5b9 >> 32;
}

// A kernel with its arguments fixed, as a graph's node has them.
struct Launch {
  c10::OperatorHandle op;
  Stack arguments;
  bool sums_in_float;
  std::optional<at::PhiloxCudaState> random;

  Stack operator()() const {
    BelowEverything below;
    // Sums round by the number of threads. Autograd's thread would keep an older one than the thread that replays.
    at::init_num_threads();
    Stack stack = arguments;
    if (random) {
      launch_seed = seed_of(*random);
      auto index = op.schema().argumentIndexWithName("generator");
      if (index) stack[*index] = at::detail::createCPUGenerator(launch_seed);
    }
    at::ScalarType type = sums_in_float ? stack[0].toTensor().scalar_type() : at::kFloat;
    bool is_half = type == at::kHalf || type == at::kBFloat16;
    if (is_half) convert(stack, at::kFloat);
    op.callBoxed(stack);
    if (is_half) convert(stack, type);
    return stack;
  }

  static void convert(Stack& stack, at::ScalarType type) {
    for (IValue& value : stack) {
      value = map_tensors(value, [&](const Tensor& tensor) { return tensor.to(type); });
    }
  }
};

// Where a launch's results go on the device.
struct Destinations {
  std::vector<Span> of_results;                   // empty for one that is already in place
  std::vector<std::pair<Span, Tensor>> of_grown;  // `out` arguments that had no memory, and what the CPU made for them

  void store(const Stack& results) const {
    auto next = of_results.begin();
    each_tensor(results, [&](const Tensor& result) {
      Span to = *next++;
      if (to.bytes) memcpy(to.start, Span(result).start, to.bytes);
    });
    for (auto& [to, grown] : of_grown) {
      if (to.bytes) memcpy(to.start, Span(grown).start, to.bytes);
    }
  }
};

// A graph keeps the value that a CPU scalar had at the capture.
Tensor frozen(const Tensor& tensor) {
  BelowEverything below;
  Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

// As index and index_put do. True if a mask makes them wait for the device.
bool upload_indexes(Stack& given, c10::Device device) {
  TORCH_CHECK(given[0].toTensor().is_cuda(),
              "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  int indexes = 0, masks = 0;
  each_tensor(given[1], [&](const Tensor& index) {
    indexes++;
    masks += index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
  });
  auto upload = [&](const Tensor& tensor) { return tensor.is_cpu() ? tensor.to(device) : tensor; };
  given[1] = map_tensors(given[1], upload);
  bool puts_host_value = given.size() > 3 && given[2].toTensor().is_cpu() && given[2].toTensor().numel() == 1;
  if (puts_host_value && masks == 1 && indexes == 1 && !given[3].toBool()) return false;  // a masked_fill
  if (puts_host_value && !given[2].toTensor().dim()) given[2] = map_tensors(given[2], upload);
  return masks > 0;
}

void blank_if_dense(const Tensor& tensor, cudaStream_t stream) {
  if (!tensor.is_non_overlapping_and_dense() || Span(tensor).bytes < SMALLEST_MARKED_BYTES) return;
  prepare(stream, [span = Span(tensor)] { blank(span.start, span.bytes); });
}

// torch's own copy between devices, or its loop over a list. The counting mode copies one element of a large tensor.
void run_across_devices(const c10::OperatorHandle& op, const Stack& given, Stack* stack) {
  c10::DispatchKeySet composite(c10::DispatchKey::CPU);
  bool is_large_copy = op.schema().name() == "aten::copy_" && elements_of(given) > MOST_COMPUTED_ELEMENTS;
  if (!is_counting() || !is_large_copy || !has_floats(given[0])) return op.redispatchBoxed(composite, stack);
  const Tensor& to = given[0].toTensor();
  Stack shortened{to.as_strided({1}, {1}), given[1].toTensor().as_strided({1}, {1}), given[2]};
  op.redispatchBoxed(composite, &shortened);
  blank_if_dense(to, c10::cuda::getCurrentCUDAStream());
  stack->resize(stack->size() - given.size());
  stack->push_back(to);
}

class Kernel : public c10::OperatorKernel {
 public:
  Kernel(Traits traits, std::optional<c10::OperatorHandle> stand_in) : traits_(traits), stand_in_(stand_in) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    Stack given(stack->end() - op.schema().arguments().size(), stack->end());
    std::optional<c10::Device> chosen;
    for (const IValue& value : given) {
      if (!chosen && value.isDevice()) chosen = value.toDevice();
      each_tensor(value, [&](const Tensor& tensor) {
        if (!chosen && tensor.is_cuda()) chosen = tensor.device();
      });
    }
    bool is_mixed = false;
    each_tensor(given, [&](const Tensor& tensor) { is_mixed |= chosen != tensor.device(); });
    if (is_mixed && traits_.mixes_devices) return run_across_devices(op, given, stack);

    c10::cuda::CUDAGuard guard(chosen.value_or(at::kCUDA));
    c10::Device device = guard.current_device();
    bool synchronizes = traits_.indexes ? upload_indexes(given, device) : traits_.synchronizes;
    if (synchronizes && Arguments{op.schema(), given}["output_size"].isInt()) synchronizes = false;
    check(op.schema(), given, device);
    if (synchronizes) c10::cuda::stream_synchronize(c10::cuda::getCurrentCUDAStream());
    Stack results = run(op, given, device);
    stack->resize(stack->size() - given.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  void check(const c10::FunctionSchema& schema, const Stack& given, c10::Device device) const {
    const std::string& name = schema.name();
    if (traits_.not_in_the_wheel) C10_CUDA_CHECK(cudaErrorNoKernelImageForDevice);
    if (traits_.nondeterministic) at::globalContext().alertNotDeterministic(name);
    for (size_t i = 1; traits_.one_layout && i < 4 && given[i].isTensorList(); i++) {
      std::vector<Tensor> weights = given[0].toTensorVector(), others = given[i].toTensorVector();
      TORCH_CHECK(others.empty() || at::native::check_fast_path_restrictions({weights, others}),
                  "params, grads and the optimizer's state must have same dtype, device, and layout (in ", name, ")");
    }
    std::optional<at::ScalarType> first;
    for (size_t i = 0; i < given.size(); i++) {
      const c10::Argument& formal = schema.arguments()[i];
      bool may_be_on_host = !is_written(formal) && (traits_.takes_host_scalars || formal.kwarg_only());
      each_tensor(given[i], [&](const Tensor& tensor) {
        at::ScalarType type = tensor.scalar_type();
        TORCH_CHECK(tensor.device() == device || (may_be_on_host && tensor.is_cpu() && !tensor.dim()),
                    "Expected all tensors to be on the same device, but got ", formal.name(), " is on ",
                    tensor.device(), ", different from other tensors on ", device, " (in ", name, ")");
        TORCH_CHECK_NOT_IMPLEMENTED(first || !traits_.no_integers || !at::isIntegralType(type, true), '"', name,
                                    "\" not implemented for '", type, "' on CUDA");
        if (!first) first = type;
        TORCH_CHECK(!traits_.one_dtype || type == first, "expected scalar type ", *first, " but found ", type, " (in ",
                    name, ")");
      });
    }
  }

  // Advances the generator as a real kernel does.
  std::optional<at::PhiloxCudaState> draw(const Arguments& given) const {
    if (!traits_.random || (given["dropout_p"].isDouble() && given["dropout_p"].toDouble() == 0)) return std::nullopt;
    auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
        given["generator"].toOptional<at::Generator>(), at::cuda::detail::getDefaultCUDAGenerator());
    std::lock_guard held(generator->mutex_);
    return generator->philox_cuda_state(4);
  }

  // Returns the results as the device's tensors.
  Stack run(const c10::OperatorHandle& op, const Stack& given, c10::Device device) const {
    const c10::FunctionSchema& schema = op.schema();
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    bool is_captured = is_capturing(stream);
    std::optional<Outputs> skipped = is_counting() ? outputs_if_skipped(op, given) : std::nullopt;
    bool is_undone = is_captured && !skipped;

    Launch launch{stand_in_.value_or(op), {}, traits_.sums_in_float, draw({schema, given})};
    HostViews view_of;
    std::vector<Tensor> written;
    Outputs outputs;
    for (size_t i = 0; i < given.size(); i++) {
      bool writes = is_written(schema.arguments()[i]);
      auto to_host = [&](const Tensor& tensor) {
        if (!tensor.is_cuda()) return is_captured ? frozen(tensor) : tensor;
        if (writes) {
          written.push_back(tensor);
          outputs.written.push_back(view_of(tensor));
        }
        if (is_undone && (writes || traits_.writes_undeclared)) {
          restore_after_capture(stream, Span(tensor).start, Span(tensor).bytes);
        }
        return view_of(tensor);
      };
      launch.arguments.push_back(given[i].isDevice() ? IValue(c10::Device(at::kCPU)) : map_tensors(given[i], to_host));
    }
    if (skipped) {
      outputs = *skipped;
    } else {
      outputs.results = launch();
    }

    Destinations destinations;
    Stack results = place(outputs, written, device, is_captured, destinations);
    long bytes = 0;
    auto add_bytes = [&](const Tensor& tensor) { bytes += std::min(tensor.nbytes(), Span(tensor).bytes); };
    each_tensor(given, add_bytes);
    each_tensor(results, add_bytes);

    Work work;
    if (skipped) {
      for (const Tensor& tensor : written) {
        if (tensor.is_floating_point()) blank_if_dense(tensor, stream);
      }
      work = [&schema, launch, shapes = outputs.results, bytes] {
        return Cost{flops_of(schema, launch.arguments, shapes), bytes};
      };
    } else if (is_captured) {
      destinations.store(outputs.results);
      for (Span span : destinations.of_results) {
        poison_after_capture(stream, span.start, span.bytes);
      }
      work = [&schema, launch, destinations, bytes] {
        Stack fresh = launch();
        destinations.store(fresh);
        return Cost{flops_of(schema, launch.arguments, fresh), bytes};
      };
    } else {
      destinations.store(outputs.results);
      work = [&] { return Cost{flops_of(schema, launch.arguments, outputs.results), bytes}; };
    }
    C10_CUDA_CHECK(enqueue(stream, std::move(work)));
    return results;
  }

  // Allocates the results on the device, and resizes the `written` arguments as the other backend's kernel did.
  Stack place(const Outputs& outputs, const std::vector<Tensor>& written, c10::Device device, bool is_captured,
              Destinations& destinations) const {
    for (size_t i = 0; i < written.size(); i++) {
      const Tensor &own = written[i], &other = outputs.written[i];
      bool was_empty = !own.numel();
      if (own.sizes() == other.sizes() && (was_empty || own.strides() == other.strides())) continue;
      own.resize_(other.sizes());
      own.unsafeGetTensorImpl()->set_sizes_and_strides(other.sizes(), other.strides());
      if (was_empty) destinations.of_grown.emplace_back(Span(own), other);
    }
    auto to_device = [&](const Tensor& result) -> Tensor {
      destinations.of_results.emplace_back();
      for (size_t i = 0; i < written.size(); i++) {
        if (outputs.written[i].is_same(result)) return written[i];
      }
      if (traits_.seeds_on_host && !is_captured && !result.dim()) {
        return result.is_cpu() ? result : Tensor(at::detail::empty_cpu({}, result.scalar_type())).zero_();
      }
      Tensor own = at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
      destinations.of_results.back() = Span(own);
      return own;
    };
    Stack results;
    for (const IValue& result : outputs.results) {
      results.push_back(map_tensors(result, to_device));
    }
    return results;
  }

  Traits traits_;
  std::optional<c10::OperatorHandle> stand_in_;
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" uint64_t emu_launch_seed() { return launch_seed; }

// To be called once torch has set its allocator up.
extern "C" void emu_blank_new_allocations() { blank_new_allocations(); }

// `stand_in` names an operator to run in place of the CPU's kernel, or is null.
extern "C" void emu_replace(const char* space, const char* name, const char* traits, const char* stand_in) {
  std::optional<c10::OperatorHandle> other;
  if (stand_in) other = c10::Dispatcher::singleton().findSchemaOrThrow(stand_in, "");
  IgnoreWarnings quiet;  // of overriding a kernel
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  auto* library = new torch::Library(torch::Library::IMPL, space, c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(Traits{traits}, other)));
}

}  // namespace emu
