// The usual cases of fused attention, without a call into Python, which has the rules and the other cases.
#pragma once
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/constant_pad_nd.h>

#include "state.h"

namespace {
using Facts = std::vector<int64_t>;

// Of a sequence's length, the rules ask only whether it is 0 or 1.
void add_facts(Facts& facts, const Tensor& tensor) {
  facts.insert(facts.end(), {int(tensor.scalar_type()), tensor.dim(), tensor.requires_grad()});
  if (tensor.dim() >= 2) {
    facts.insert(facts.end(), tensor.sizes().begin(), tensor.sizes().end() - 2);
    facts.insert(facts.end(), {std::min<int64_t>(tensor.size(-2), 2), tensor.size(-1), tensor.stride(-1) == 1});
  }
}

void add_switches(Facts& facts) {
  auto& context = at::globalContext();
  facts.insert(facts.end(),
               {context.userEnabledFlashSDP(), context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
                context.userEnabledCuDNNSDP(), context.deterministicAlgorithms(),
                context.deterministicAlgorithmsWarnOnly(), c10::GradMode::is_enabled()});
  for (auto kernel : context.sDPPriorityOrder()) {
    facts.push_back(int(kernel));
  }
}

// Attention's composite asks this stub, not the dispatcher. The answers are kept by all that they depend on.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                         double dropout, bool is_causal, std::optional<double> scale, bool is_grouped) {
  auto ask = [&] {
    return ask_python("attention_kernel", {query, key, value, mask, dropout, is_causal, is_grouped}).toInt();
  };
  auto is_plain = [](const Tensor& each) {
    return each.dim() >= 2 && !each.unsafeGetTensorImpl()->is_python_dispatch();
  };
  if (!is_plain(query) || !is_plain(key) || !is_plain(value) || (mask && !is_plain(*mask))) {
    return ask();
  }
  Facts facts{query.get_device(), dropout > 0, is_causal, is_grouped, query.size(-2) == key.size(-2)};
  if (mask) {
    facts.insert(facts.end(), {-1, mask->dim(), mask->requires_grad(), mask->stride(-1) == 1});
  }
  for (const Tensor* each : {&query, &key, &value}) {
    add_facts(facts, *each);
  }
  add_switches(facts);
  static thread_local std::map<Facts, int64_t> answers;
  auto found = answers.find(facts);
  return found == answers.end() ? answers.emplace(facts, ask()).first->second : found->second;
}

// For the CPU, so it gets aliases. float32 takes this kernel, and so most tests do.
std::tuple<Tensor, Tensor, Tensor, Tensor> efficient_attention(const Tensor& query, const Tensor& key,
                                                               const Tensor& value, const std::optional<Tensor>& bias,
                                                               bool keeps_sums, double dropout, bool is_causal,
                                                               std::optional<double> scale) {
  if (dropout || query.size(3) != value.size(3) || !query.numel()) {
    auto results =
        ask_python("efficient_attention", {query, key, value, bias, dropout, is_causal, scale}).toTensorVector();
    return {results[0], results[1], results[2], results[2]};
  }
  auto [output, sums] = at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, bias, scale);
  auto seed = [] { return Tensor(at::detail::empty_cpu({}, c10::kLong)); };
  // A bias alone may need a gradient, though `keeps_sums` does not say so.
  bool needs_sums = keeps_sums || bias;
  return {output.transpose(1, 2).contiguous().transpose(1, 2),
          needs_sums ? at::constant_pad_nd(sums, {0, -query.size(2) & 31}).contiguous()
                     : sums.new_empty({query.size(0), query.size(1), 0}),
          seed(), seed()};
}
}  // namespace
