// The FLOPs of matrix products, convolutions and attention: two for each multiply-add. Other operators count none.
// Attention counts the pairs of a query and a key that its kernel visits: all of them under a mask tensor, and only
// those that are allowed under a causal flag, a window or the bounds of packed sequences.
#pragma once
#include "tensors.h"

namespace emu {

// An operator's arguments by name.
struct Arguments {
  const c10::FunctionSchema& schema;
  const Stack& values;

  IValue operator[](const char* name) const {
    auto index = schema.argumentIndexWithName(name);
    return index ? values[*index] : IValue();
  }
  Tensor tensor(const char* name) const { return (*this)[name].isTensor() ? (*this)[name].toTensor() : Tensor(); }
  long number(const char* name, long otherwise) const {
    return (*this)[name].isInt() ? (*this)[name].toInt() : otherwise;
  }
};

inline long product_flops(const Tensor& left, const Tensor& right) {
  return 2 * left.numel() * (right.dim() > 1 ? right.size(-1) : 1);
}

inline long convolution_flops(const Arguments& given, const Tensor& output) {
  Tensor weight = given.tensor("weight");
  const Tensor& places = given["transposed"].toBool() ? given.tensor("input") : output;
  return 2 * places.numel() * (weight.numel() / weight.size(0));
}

// A negative limit is none. The last query lines up with the last key.
inline long visited_pairs(long queries, long keys, long left, long right) {
  long pairs = 0;
  for (long own = keys - queries; own < keys; own++) {
    long first = left < 0 ? 0 : std::max(0L, own - left);
    long end = right < 0 ? keys : std::min(keys, own + right + 1);
    pairs += std::max(0L, end - first);
  }
  return pairs;
}

inline long attention_flops(const Arguments& given) {
  const std::string& name = given.schema.name();
  Tensor query = given.tensor("query"), key = given.tensor("key"), value = given.tensor("value");
  bool has_heads_first = name.find("scaled_dot_product") != std::string::npos;
  bool is_causal = given["is_causal"].isBool() ? given["is_causal"].toBool() : given.number("custom_mask_type", 0);
  long left = given.number("window_size_left", -1);
  long right = is_causal ? 0 : given.number("window_size_right", -1);

  bool is_efficient = given.schema.argumentIndexWithName("cu_seqlens_q").has_value();
  Tensor query_bounds = given.tensor(is_efficient ? "cu_seqlens_q" : "cum_seq_q");
  Tensor key_bounds = given.tensor(is_efficient ? "cu_seqlens_k" : "cum_seq_k");
  long pairs = 0;
  if (!has_heads_first && query_bounds.defined() && query_bounds.numel()) {
    const int* queries = query_bounds.const_data_ptr<int>();
    const int* keys = key_bounds.const_data_ptr<int>();
    for (long i = 1; i < query_bounds.numel(); i++) {
      pairs += visited_pairs(queries[i] - queries[i - 1], keys[i] - keys[i - 1], left, right);
    }
  } else {
    int tokens = has_heads_first ? -2 : -3;
    pairs = query.size(0) * visited_pairs(query.size(tokens), key.size(tokens), left, right);
  }
  // The backward pass computes the scores again, and then four gradients.
  bool is_backward = name.ends_with("backward");
  long width = is_backward ? 3 * query.size(-1) + 2 * value.size(-1) : query.size(-1) + value.size(-1);
  return 2 * pairs * query.size(has_heads_first ? -3 : -2) * width;
}

// The arguments are host views, so that a replay reads that step's bounds.
inline long flops_of(const c10::FunctionSchema& schema, const Stack& values, const Stack& results) {
  Arguments given{schema, values};
  std::string_view name = schema.name();
  name.remove_prefix(name.find("::") + 2);
  if (name == "mm" || name == "bmm" || name == "mv" || name == "_scaled_mm" || name == "_grouped_mm") {
    return product_flops(values[0].toTensor(), values[1].toTensor());
  }
  if (name.starts_with("addmm") || name.starts_with("baddbmm") || name.starts_with("addbmm") ||
      name.starts_with("addmv") || name == "_addmm_activation") {
    return product_flops(values[1].toTensor(), values[2].toTensor());
  }
  if (name == "gemm_4bit" || name == "gemv_4bit") {
    return 2 * values[0].toTensor().numel() * given["shapeB"].toListRef()[0].toInt();
  }
  if (name == "_convolution") return convolution_flops(given, results[0].toTensor());
  if (name == "convolution_backward") {
    auto wanted = given["output_mask"].toBoolList();
    return (wanted.get(0) + wanted.get(1)) * convolution_flops(given, given.tensor("grad_output"));
  }
  bool is_attention = name.find("_attention") != name.npos && given["query"].isTensor() && given["value"].isTensor();
  return is_attention ? attention_flops(given) : 0;
}

}  // namespace emu
