// A single entry point for every libtorch operator. Arguments are converted according to the operator's schema.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>

#include "tensors.h"

namespace lissom {

inline std::vector<c10::OperatorHandle> operatorHandles;

// Integral numbers are passed as int64, so that they never promote an integer tensor to floating point.
inline c10::Scalar toScalar(Napi::Value value) {
  if (value.IsBoolean()) return value.As<Napi::Boolean>().Value();
  double number = value.As<Napi::Number>().DoubleValue();
  bool isInteger = number == std::trunc(number) && std::abs(number) < 0x1p53;
  return isInteger ? c10::Scalar(static_cast<int64_t>(number)) : c10::Scalar(number);
}

inline c10::IValue toIValue(Napi::Value value, const c10::TypePtr& type) {
  switch (type->kind()) {
    case c10::TypeKind::TensorType: {
      if (!value.IsNumber()) return unwrapTensor(value);
      auto number = c10::scalar_to_tensor(toScalar(value));
      number.unsafeGetTensorImpl()->set_wrapped_number(true);
      return number;
    }
    case c10::TypeKind::OptionalType:
      return value.IsNull() || value.IsUndefined() ? c10::IValue() : toIValue(value, type->containedType(0));
    case c10::TypeKind::ListType: {
      auto array = value.As<Napi::Array>();
      c10::impl::GenericList list(type->containedType(0));
      for (uint32_t i = 0, n = array.Length(); i < n; i++) list.push_back(toIValue(array[i], type->containedType(0)));
      return list;
    }
    case c10::TypeKind::IntType: return value.As<Napi::Number>().Int64Value();
    case c10::TypeKind::FloatType: return value.As<Napi::Number>().DoubleValue();
    case c10::TypeKind::NumberType: return toScalar(value);
    case c10::TypeKind::BoolType: return value.As<Napi::Boolean>().Value();
    case c10::TypeKind::StringType: return value.As<Napi::String>().Utf8Value();
    case c10::TypeKind::DeviceObjType: return c10::Device(value.As<Napi::String>().Utf8Value());
    default: TORCH_CHECK(false, "arguments of type ", type->str(), " are not supported");
  }
}

inline Napi::Value toJsValue(Napi::Env env, const c10::IValue& value) {
  if (value.isTensor()) return wrapTensor(env, value.toTensor());
  if (value.isList()) return toJsArray(env, value.toListRef(), toJsValue);
  if (value.isBool()) return Napi::Boolean::New(env, value.toBool());
  if (value.isScalar()) return Napi::Number::New(env, value.toScalar().toDouble());
  TORCH_CHECK(value.isNone(), "results of type ", value.tagKind(), " are not supported");
  return env.Null();
}

// (name, overload) → an operator ID for `callOperator`, or null if this libtorch has no such operator.
inline Napi::Value findOperator(const Napi::CallbackInfo& args) {
  auto schemaHandle = c10::Dispatcher::singleton().findSchema({args[0].ToString(), args[1].ToString()});
  if (!schemaHandle) return args.Env().Null();
  operatorHandles.push_back(*schemaHandle);
  return Napi::Number::New(args.Env(), operatorHandles.size() - 1);
}

// (operatorId, ...arguments), in the schema's order. An undefined argument takes its default value.
inline Napi::Value callOperator(const Napi::CallbackInfo& args) {
  const auto& handle = operatorHandles.at(args[0].As<Napi::Number>().Uint32Value());
  const auto& parameters = handle.schema().arguments();
  TORCH_CHECK(args.Length() <= parameters.size() + 1, "too many arguments for ", handle.schema());
  torch::jit::Stack stack;
  stack.reserve(parameters.size());
  for (const auto& parameter : parameters) {
    Napi::Value value = args[stack.size() + 1];
    bool useDefault = value.IsUndefined() && parameter.default_value();
    stack.push_back(useDefault ? *parameter.default_value() : toIValue(value, parameter.type()));
  }
  handle.callBoxed(stack);
  // An in-place operator returns its first argument, which needs no second handle.
  const auto& returns = handle.schema().returns();
  if (returns.size() == 1 && returns[0].alias_info() && returns[0].alias_info()->isWrite()) return args[1];
  return stack.size() == 1 ? toJsValue(args.Env(), stack[0]) : toJsArray(args.Env(), stack, toJsValue);
}

}  // namespace lissom
