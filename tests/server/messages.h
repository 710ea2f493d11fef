// Requests written in protobuf's text format.
#pragma once

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "embedshard/v1/tensor.pb.h"

namespace embedshard::server {

using Floats = std::vector<float>;

// A tensor in the text format.
template <typename T>
std::string TensorText(const char* dtype, const std::vector<T>& values) {
  const std::string bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
  return absl::StrCat("{ dtype: ", dtype, " data: '", absl::CEscape(bytes), "' }");
}
inline std::string Int32s(const std::vector<int32_t>& values) {
  return TensorText("INT32", values);
}
inline std::string Int64s(const std::vector<int64_t>& values) {
  return TensorText("INT64", values);
}
inline std::string Float32s(const Floats& values) { return TensorText("FLOAT32", values); }

inline Floats FloatsOf(const v1::Tensor& tensor) {
  const auto* values = reinterpret_cast<const float*>(tensor.data().data());
  return {values, values + tensor.data().size() / sizeof(float)};
}

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

}  // namespace embedshard::server
