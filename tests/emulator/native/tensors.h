// An operator's boxed arguments, and views of the device's tensors that other backends' kernels can take.
#pragma once
#define AT_PER_OPERATOR_HEADERS
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>

namespace emu {

using at::Tensor;
using c10::IValue;
using Stack = std::vector<IValue>;

template <class Change>
IValue map_tensors(const IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) {
    changed.push_back(map_tensors(each, change));
  }
  return changed;
}

template <class Visit>
void each_tensor(c10::ArrayRef<IValue> values, const Visit& visit) {
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList()) each_tensor(value.toListRef(), visit);
  }
}

inline bool is_written(const c10::Argument& formal) { return formal.alias_info() && formal.alias_info()->isWrite(); }

// The memory from a tensor's first element to its last.
struct Span {
  void* start = nullptr;
  size_t bytes = 0;

  Span() = default;
  explicit Span(const Tensor& tensor) {
    if (!tensor.numel()) return;
    start =
        static_cast<char*>(const_cast<void*>(tensor.storage().data())) + tensor.storage_offset() * tensor.itemsize();
    bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  }
};

// Makes CPU tensors on the device's memory. Like a kernel's pointer, a view does not keep the memory allocated.
class HostViews {
 public:
  Tensor operator()(const Tensor& tensor) {
    Tensor& view = views_[tensor.unsafeGetTensorImpl()];
    if (!view.defined()) view = make(tensor);
    return view;
  }

 private:
  Tensor make(const Tensor& tensor) {
    if (!tensor.numel()) {  // an `out` argument, which the kernel may grow
      return at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    }
    void* data = const_cast<void*>(tensor.storage().data());
    TORCH_CHECK(data, "CUDA error: an illegal memory access was encountered (the tensor's storage was freed)");
    c10::Storage& storage = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = c10::Storage({}, tensor.storage().nbytes(), at::DataPtr(data, at::kCPU));
    c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
    Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), cpu, tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
  }

  std::unordered_map<const void*, c10::Storage> storages_;
  std::unordered_map<const void*, Tensor> views_;
};

// Autograd, autocast and Python's modes have all seen the operator by the time that it reaches a kernel.
class BelowEverything {
 public:
  BelowEverything() { at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED); }
  ~BelowEverything() { at::impl::PythonTorchFunctionTLS::set_disabled_state(before_); }

 private:
  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
  at::impl::TorchFunctionDisabledState before_ = at::impl::PythonTorchFunctionTLS::get_disabled_state();
};

}  // namespace emu
