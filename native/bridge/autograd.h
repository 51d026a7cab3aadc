// Gradient computation, and custom backward passes that are written in JavaScript.
#pragma once

#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "tensors.h"

namespace lissom {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// (enabled) → the previous mode.
inline Napi::Value setGradientMode(const Napi::CallbackInfo& args) {
  bool wasEnabled = c10::GradMode::is_enabled();
  c10::GradMode::set_enabled(args[0].ToBoolean());
  return Napi::Boolean::New(args.Env(), wasEnabled);
}

// (scalar, inputs) → a gradient for each input, or null where the scalar does not depend on it.
inline Napi::Value computeGradients(const Napi::CallbackInfo& args) {
  // A JavaScript callback can run only on the JavaScript thread.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  auto inputs = unwrapTensors(args[1]);
  auto results = torch::autograd::grad({unwrapTensor(args[0])}, inputs, {}, false, false, /*allow_unused=*/true);
  c10::NoGradGuard noGradGuard;
  for (size_t i = 0; i < inputs.size(); i++) {
    // Fused optimizers iterate over a weight and its gradient as flat memory, so their strides must match.
    if (results[i].defined() && results[i].strides() != inputs[i].strides()) {
      results[i] = at::empty_like(inputs[i]).copy_(results[i]);
    }
  }
  return toJsArray(args.Env(), results, wrapTensor);
}

// A backward callback passes its results to setInputGradients, because its scope frees them before it returns.
inline variable_list pendingInputGradients;
inline void setInputGradients(const Napi::CallbackInfo& args) { pendingInputGradients = unwrapTensors(args[0]); }

struct CallbackHolder : torch::CustomClassHolder {
  Napi::FunctionReference function;
};

struct JavaScriptFunction : torch::autograd::Function<JavaScriptFunction> {
  static at::Tensor forward(AutogradContext* context, at::TensorList, const Napi::CallbackInfo* args) {
    auto callback = c10::make_intrusive<CallbackHolder>();
    callback->function = Napi::Persistent((*args)[3].As<Napi::Function>());
    context->saved_data["callback"] = c10::IValue::make_capsule(callback);
    context->save_for_backward(unwrapTensors((*args)[2]));
    return unwrapTensor((*args)[1]).detach();
  }

  static variable_list backward(AutogradContext* context, variable_list outputGradients) {
    auto capsule = context->saved_data["callback"].toCapsule();
    auto& function = static_cast<CallbackHolder&>(*capsule).function;
    Napi::HandleScope scope(function.Env());
    auto saved = toJsArray(function.Env(), context->get_saved_variables(), wrapTensor);
    function.Call({wrapTensor(function.Env(), outputGradients[0]), saved});
    auto results = std::exchange(pendingInputGradients, {});
    results.emplace_back();  // The `args` argument of `forward` has no gradient.
    return results;
  }
};

// (inputs, output, saved, backward) → `output`, with `backward(outputGradient, saved)` as its backward pass.
inline Napi::Value attachBackward(const Napi::CallbackInfo& args) {
  auto inputs = unwrapTensors(args[0]);
  return wrapTensor(args.Env(), JavaScriptFunction::apply(at::TensorList(inputs), &args));
}

}  // namespace lissom
