// Which calls of an operator make the host wait for the device. The rules are those of `test_sync_warning` in torch's
// test/test_torch.py.
#pragma once
#include "state.h"

namespace {
using Arguments = c10::ArrayRef<IValue>;
using WaitRule = bool (*)(const c10::FunctionSchema&, Arguments);

const IValue& argument_named(const char* name, const c10::FunctionSchema& schema, Arguments arguments) {
  return arguments[schema.argumentIndexWithName(name).value()];
}

bool is_mask(const Tensor& index) {
  return index.scalar_type() == c10::kBool || index.scalar_type() == c10::kByte;
}

// A mask on the device has to be counted, and numbers on the CPU have to be copied.
bool index_waits(const c10::FunctionSchema& schema, Arguments arguments) {
  for (const IValue& entry : argument_named("indices", schema, arguments).toListRef()) {
    if (!entry.isTensor() || !entry.toTensor().defined() || entry.toTensor().dim() == 0) {
      continue;
    }
    const Tensor& index = entry.toTensor();
    bool is_counted = is_mask(index) && !index.is_cpu();
    bool is_copied = !is_mask(index) && index.is_cpu();
    if (is_counted || is_copied) {
      return true;
    }
  }
  return false;
}

// To assign one number from the host is a `masked_fill`, which need not wait.
bool index_put_waits(const c10::FunctionSchema& schema, Arguments arguments) {
  const Tensor& values = argument_named("values", schema, arguments).toTensor();
  bool accumulates = argument_named("accumulate", schema, arguments).toBool();
  bool is_masked_fill = values.is_cpu() && values.numel() == 1 && !accumulates;
  return !is_masked_fill && index_waits(schema, arguments);
}

bool repeat_interleave_waits(const c10::FunctionSchema& schema, Arguments arguments) {
  return argument_named("output_size", schema, arguments).isNone();
}

// Returns an operator's rule, or null if it never waits. Most operators wait just if their output depends on values.
WaitRule wait_rule_for(const c10::FunctionSchema& schema, bool depends_on_values) {
  if (schema.name() == "aten::index") {
    return index_waits;
  }
  if (schema.name() == "aten::_index_put_impl_") {
    return index_put_waits;
  }
  if (schema.name() == "aten::repeat_interleave") {
    return repeat_interleave_waits;
  }
  if (depends_on_values) {
    return [](const c10::FunctionSchema&, Arguments) { return true; };
  }
  return nullptr;
}
}  // namespace
