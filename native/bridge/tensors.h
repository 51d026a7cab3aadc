// The table of live tensors. JavaScript holds integer handles into it and frees them explicitly, because its garbage
// collector cannot see native memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <napi.h>

#include <cstring>
#include <unordered_map>

namespace lissom {

// These are never destroyed, because the device allocator may already have been destroyed at exit.
inline auto& liveTensors = *new std::unordered_map<int64_t, at::Tensor>;
inline auto& tensorFactory = *new Napi::FunctionReference;
inline int64_t nextHandle = 1;

inline int64_t getHandle(Napi::Value tensor) {
  TORCH_CHECK(tensor.IsObject(), "expected a tensor");
  return tensor.As<Napi::Object>().Get("handle").ToNumber().Int64Value();
}

inline at::Tensor unwrapTensor(Napi::Value tensor) {
  auto entry = liveTensors.find(getHandle(tensor));
  TORCH_CHECK(entry != liveTensors.end(), "a tensor was used after its scope freed it");
  return entry->second;
}

inline Napi::Value wrapTensor(Napi::Env env, at::Tensor tensor) {
  if (!tensor.defined()) return env.Null();
  liveTensors.emplace(nextHandle, std::move(tensor));
  return tensorFactory.Call({Napi::Number::New(env, nextHandle++)});
}

template <typename List, typename Convert>
Napi::Array toJsArray(Napi::Env env, const List& items, Convert convert) {
  auto array = Napi::Array::New(env, items.size());
  for (uint32_t i = 0; i < items.size(); i++) array.Set(i, convert(env, items[i]));
  return array;
}

inline std::vector<at::Tensor> unwrapTensors(Napi::Value value) {
  auto array = value.As<Napi::Array>();
  std::vector<at::Tensor> tensors(array.Length());
  for (uint32_t i = 0; i < tensors.size(); i++) {
    if (Napi::Value item = array[i]; !item.IsNull() && !item.IsUndefined()) tensors[i] = unwrapTensor(item);
  }
  return tensors;
}

inline void setTensorFactory(const Napi::CallbackInfo& args) {
  tensorFactory = Napi::Persistent(args[0].As<Napi::Function>());
}

inline void freeTensor(const Napi::CallbackInfo& args) { liveTensors.erase(args[0].As<Napi::Number>().Int64Value()); }

inline Napi::Value countTensors(const Napi::CallbackInfo& args) {
  return Napi::Number::New(args.Env(), liveTensors.size());
}

inline Napi::Value getMetadata(const Napi::CallbackInfo& args) {
  auto tensor = unwrapTensor(args[0]);
  auto metadata = Napi::Object::New(args.Env());
  metadata["shape"] = toJsArray(args.Env(), tensor.sizes(), Napi::Number::New);
  metadata["scalarType"] = static_cast<int>(tensor.scalar_type());
  metadata["device"] = tensor.device().str();
  return metadata;
}

// (tensor, bytes, intoTensor): copies between a contiguous CPU tensor and a Uint8Array of the same byte length.
inline void copyBytes(const Napi::CallbackInfo& args) {
  auto tensor = unwrapTensor(args[0]);
  auto bytes = args[1].As<Napi::Uint8Array>();
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.nbytes() == bytes.ByteLength(), "a tensor of shape ",
              tensor.sizes(), " does not hold ", bytes.ByteLength(), " bytes");
  if (tensor.nbytes() == 0) return;
  if (args[2].ToBoolean()) std::memcpy(tensor.data_ptr(), bytes.Data(), tensor.nbytes());
  else std::memcpy(bytes.Data(), tensor.data_ptr(), tensor.nbytes());
}

}  // namespace lissom
