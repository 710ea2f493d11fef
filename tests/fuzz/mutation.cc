#include "tests/fuzz/mutation.h"

#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace embedshard::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// Small, or next to a power of two, of either sign.
int64_t Integer(std::minstd_rand& random) {
  if (random() % 4 != 0) return static_cast<int64_t>(random() % 10) - 1;
  const uint64_t value = (uint64_t{1} << random() % 64) + random() % 3 - 1;
  return static_cast<int64_t>(random() % 4 == 0 ? -value : value);
}

float Float(std::minstd_rand& random) {
  constexpr float kValues[] = {0, 1, -1, 0.5F, 1e-40F, 3e38F, INFINITY, NAN};
  return kValues[random() % std::size(kValues)];
}

// Takes the bytes for an array of 32-bit values.
std::string Bytes(std::string bytes, std::minstd_rand& random) {
  const int64_t value = Integer(random);
  if (bytes.size() < 8 || random() % 3 == 0) {
    bytes.resize(random() % 2 == 0 ? bytes.size() + 4 : random() % 12 * 4);
  } else {
    std::memcpy(&bytes[random() % (bytes.size() / 4 - 1) * 4], &value, random() % 2 == 0 ? 4 : 8);
  }
  return bytes;
}

void SetScalar(Message& message, const Field* field, std::minstd_rand& random) {
  const auto& fields = *message.GetReflection();
  const int64_t value = Integer(random);
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return fields.SetInt32(&message, field, static_cast<int32_t>(value));
    case Field::CPPTYPE_UINT32:
      return fields.SetUInt32(&message, field, static_cast<uint32_t>(value));
    case Field::CPPTYPE_INT64:
      return fields.SetInt64(&message, field, value);
    case Field::CPPTYPE_UINT64:
      return fields.SetUInt64(&message, field, value);
    case Field::CPPTYPE_ENUM:
      return fields.SetEnumValue(&message, field, static_cast<int>(value));
    case Field::CPPTYPE_BOOL:
      return fields.SetBool(&message, field, value > 0);
    case Field::CPPTYPE_FLOAT:
      return fields.SetFloat(&message, field, Float(random));
    case Field::CPPTYPE_STRING:
      return fields.SetString(&message, field,
                              field->type() == Field::TYPE_BYTES
                                  ? Bytes(fields.GetString(message, field), random)
                                  : std::string(1, static_cast<char>('a' + random() % 4)));
    default:
      return;
  }
}

}  // namespace

void MutateField(Message& message, std::minstd_rand& random) {
  const auto& type = *message.GetDescriptor();
  const auto& fields = *message.GetReflection();
  if (type.field_count() == 0) return;
  std::vector<const Field*> present;
  fields.ListFields(message, &present);
  const Field* const field = present.empty() || random() % 3 == 0
                                 ? type.field(static_cast<int>(random() % type.field_count()))
                                 : present[random() % present.size()];
  const bool nested = field->cpp_type() == Field::CPPTYPE_MESSAGE;
  if (random() % 12 == 0 || (field->is_repeated() && !nested)) {
    fields.ClearField(&message, field);
  } else if (!nested) {
    SetScalar(message, field, random);
  } else if (!field->is_repeated()) {
    MutateField(*fields.MutableMessage(&message, field), random);
  } else {
    const int size = fields.FieldSize(message, field);
    Message* const item = size == 0 ? fields.AddMessage(&message, field)
                                    : fields.MutableRepeatedMessage(
                                          &message, field, static_cast<int>(random() % size));
    if (random() % 6 == 0) fields.AddMessage(&message, field)->CopyFrom(*item);
    MutateField(*item, random);
  }
}

}  // namespace embedshard::fuzz
