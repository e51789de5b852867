// The two parts of fused attention that are in C++. The rules and the other kernels are in `built_in/attention*.py`.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/constant_pad_nd.h>

#include "state.h"

namespace {
// Returns the number of the kernel that takes a call. Attention's composite asks this stub, not the dispatcher.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  return ask_python("attention_kernel", {query, key, value, mask, dropout, is_causal, enable_gqa}).toInt();
}

// The memory-efficient kernel, which float32 takes, and so most tests do. It is registered for the CPU, so it gets
// aliases. Returns the output, the logarithms of the softmax's sums, and the seed and offset of its dropout.
std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_attention(const Tensor& query, const Tensor& key,
                                                               const Tensor& value, const std::optional<Tensor>& bias,
                                                               bool keeps_sums, double dropout, bool is_causal,
                                                               std::optional<double> scale) {
  bool suits_cpu_kernel = !dropout && query.size(3) == value.size(3) && query.numel();
  if (!suits_cpu_kernel) {
    IValue answer = ask_python("efficient_attention", {query, key, value, bias, dropout, is_causal, scale});
    auto results = answer.toTensorVector();
    return {results[0], results[1], results[2], results[2]};
  }
  auto [output, sums] = at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, bias, scale);
  // The real kernel lays its output out by position first, and then by head.
  output = output.transpose(1, 2).contiguous().transpose(1, 2);
  // A bias alone may need a gradient, though `keeps_sums` does not say so.
  if (keeps_sums || bias) {
    int64_t padding = -query.size(2) & 31;  // up to a multiple of 32
    sums = at::constant_pad_nd(sums, {0, padding}).contiguous();
  } else {
    sums = sums.new_empty({query.size(0), query.size(1), 0});
  }
  Tensor seed(at::detail::empty_cpu({}, c10::kLong));
  Tensor offset(at::detail::empty_cpu({}, c10::kLong));
  return {output, sums, seed, offset};
}
}  // namespace
