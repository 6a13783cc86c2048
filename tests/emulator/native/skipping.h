// The counting mode: which launches are skipped, and the shapes of their results.
//
// A launch is skipped if it gives floats, and is large or reads a blank tensor. So integers, indexes and masks are
// real, and so are scalars and a program's small checks of its own kernels.
#pragma once
#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>

#include "emulator.h"
#include "tensors.h"

namespace emu {

constexpr long ALWAYS_COMPUTED_ELEMENTS = 1 << 13;
constexpr long MOST_COMPUTED_ELEMENTS = 1 << 22;

// What an operator returns and writes to, as tensors on the host or on the meta device.
struct Outputs {
  Stack results;
  std::vector<Tensor> written;
};

inline bool is_blank(const Tensor& tensor) {
  Span span(tensor);
  if (!tensor.is_cuda() || !tensor.is_floating_point() || span.bytes < SMALLEST_MARKED_BYTES) return false;
  return is_marked_blank(span.start) || is_marked_blank(tensor.storage().data());
}

inline long elements_of(c10::ArrayRef<IValue> values) {
  long elements = 0;
  each_tensor(values, [&](const Tensor& tensor) { elements += tensor.numel(); });
  return elements;
}

inline bool has_floats(c10::ArrayRef<IValue> values) {
  bool found = false;
  each_tensor(values, [&](const Tensor& tensor) { found |= tensor.is_floating_point(); });
  return found;
}

// Appends all that an output's shape can depend on.
inline void append_signature(std::string& signature, const IValue& value) {
  auto append = [&](long number) { signature.append(reinterpret_cast<char*>(&number), sizeof number); };
  signature += value.tagKind();
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    append(long(tensor.scalar_type()));
    for (long axis = 0; axis < tensor.dim(); axis++) {
      append(tensor.size(axis));
      append(tensor.stride(axis));
    }
  } else if (value.isList()) {
    for (const IValue& each : value.toListRef()) {
      append_signature(signature, each);
    }
  } else if (value.isInt()) {
    append(value.toInt());
  } else if (value.isBool()) {
    append(value.toBool());
  } else if (value.isString()) {
    signature += value.toStringRef();
  } else if (value.isDouble()) {
    append(std::bit_cast<long>(value.toDouble()));
  }
}

// As cuDNN does. A convolution's meta kernel knows no backend, and gives contiguous results.
inline void keep_channels_last(const Stack& given, Stack& results) {
  constexpr auto format = at::MemoryFormat::ChannelsLast;
  bool has_it = false;
  each_tensor(given, [&](const Tensor& tensor) { has_it |= tensor.suggest_memory_format() == format; });
  each_tensor(results, [&](const Tensor& result) {
    if (has_it && result.dim() == 4) result.unsafeGetTensorImpl()->empty_tensor_restride(format);
  });
}

// Nothing if the operator has no meta kernel, or if its shapes depend on values.
inline std::optional<Outputs> run_meta_kernel(const c10::OperatorHandle& op, const Stack& given) {
  BelowEverything below;
  Outputs outputs;
  bool returns_only_arguments = true;
  for (const c10::Argument& result : op.schema().returns()) {
    returns_only_arguments &= is_written(result);
  }
  for (size_t i = 0; i < given.size(); i++) {
    auto to_meta = [&](const Tensor& tensor) -> Tensor {
      if (!tensor.is_cuda()) return tensor;
      Tensor meta = at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
      if (is_written(op.schema().arguments()[i])) outputs.written.push_back(meta);
      return meta;
    };
    outputs.results.push_back(given[i].isDevice() ? IValue(c10::Device(at::kMeta)) : map_tensors(given[i], to_meta));
  }
  auto is_sized = [](const Tensor& tensor) { return tensor.numel() > 0; };
  size_t returned = op.schema().returns().size();
  if (!returned || (returns_only_arguments && returned == outputs.written.size() &&
                    std::ranges::all_of(outputs.written, is_sized))) {
    outputs.results.assign(outputs.written.begin(), outputs.written.begin() + returned);
    return outputs;
  }
  try {
    op.callBoxed(outputs.results);
  } catch (const std::exception&) {
    return std::nullopt;  // the CPU's kernel raises again if the arguments are at fault
  }
  if (op.schema().name().find("convolution") != std::string::npos) keep_channels_last(given, outputs.results);
  return outputs;
}

// Most meta kernels are written in Python, and a model's layers repeat.
inline std::optional<Outputs> infer_outputs(const c10::OperatorHandle& op, const Stack& given) {
  static std::mutex lock;
  static auto& known = *new std::unordered_map<std::string, std::optional<Outputs>>;
  std::string signature = op.schema().name() + op.schema().overload_name();
  for (const IValue& value : given) {
    append_signature(signature, value);
  }
  {
    std::lock_guard held(lock);
    if (auto found = known.find(signature); found != known.end()) return found->second;
  }
  std::optional<Outputs> outputs = run_meta_kernel(op, given);
  std::lock_guard held(lock);
  return known.emplace(signature, outputs).first->second;
}

// The outputs' shapes if the launch is to be skipped.
inline std::optional<Outputs> outputs_if_skipped(const c10::OperatorHandle& op, const Stack& given) {
  if (!has_floats(given) || elements_of(given) <= ALWAYS_COMPUTED_ELEMENTS) return std::nullopt;
  std::optional<Outputs> outputs = infer_outputs(op, given);
  if (!outputs) return std::nullopt;
  bool reads_blank = false;
  for (size_t i = 0; i < given.size(); i++) {
    if (is_written(op.schema().arguments()[i])) continue;
    each_tensor(given[i], [&](const Tensor& tensor) { reads_blank |= is_blank(tensor); });
  }
  auto is_float = [](const Tensor& tensor) { return tensor.is_floating_point(); };
  bool gives_floats = has_floats(outputs->results) || std::ranges::any_of(outputs->written, is_float);
  bool is_large = elements_of(given) + elements_of(outputs->results) > MOST_COMPUTED_ELEMENTS;
  bool is_first_of_equals = reads_blank && op.schema().name() == "aten::argmax";
  return is_first_of_equals || (gives_floats && (is_large || reads_blank)) ? outputs : std::nullopt;
}

// Neither a skipped launch nor a Triton kernel writes its results, so each allocation starts blank.
inline void blank_new_allocations() {
  static std::once_flag once;
  std::call_once(once, [] {
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& entry) {
      if (entry.action_ != std::decay_t<decltype(entry)>::ALLOC) return;
      void* start = reinterpret_cast<void*>(entry.addr_);
      prepare(static_cast<cudaStream_t>(entry.stream_), [start, bytes = entry.size_] { blank(start, bytes); });
    });
  });
}

}  // namespace emu
