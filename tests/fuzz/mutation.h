#pragma once

#include <google/protobuf/message.h>

#include <random>

namespace embedshard::fuzz {

// Clears one field at any depth, repeats it, or gives it a value near a likely boundary.
void MutateField(google::protobuf::Message& message, std::minstd_rand& random);

}  // namespace embedshard::fuzz
