// The buffers of one call from XLA. Each is handed out only if it has the type and shape that the kernel will assume.
#pragma once

#include <stdexcept>
#include <string>

#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Shape = std::initializer_list<Size>;

inline void require(bool condition, const char* name, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + problem);
}

class Buffer {
 public:
  Buffer(ffi::AnyBuffer buffer, const char* name) : buffer_(buffer), name_(name) {}

  Size rank() const { return buffer_.dimensions().size(); }
  Size count() const { return buffer_.element_count(); }
  ffi::DataType type() const { return buffer_.element_type(); }
  Size item_bytes() const { return ffi::ByteWidth(buffer_.element_type()); }
  void check(bool condition, const char* problem) const { require(condition, name_, problem); }

  // The size of an axis, counted from the end as in NumPy: -1 is the last.
  Size operator[](Size axis) const {
    check(rank() >= -axis, "has too few axes");
    return buffer_.dimensions()[rank() + axis];
  }

  // The product of all axes before the last `axes`.
  Size leading(Size axes) const { return axes < rank() ? (*this)[-axes - 1] * leading(axes + 1) : 1; }

  // Leading axes may be flattened into the first of `shape`.
  void check_shape(Shape shape) const {
    Size axis = 1 - Size(shape.size());
    bool fits = leading(-axis) == *shape.begin();
    for (const Size* size = shape.begin() + 1; size < shape.end(); size++) fits &= (*this)[axis++] == *size;
    check(fits, "has the wrong shape");
  }

  template <class T>
  T* as(Shape shape) const {
    check_shape(shape);
    check(holds<T>(), "has the wrong type");
    return static_cast<T*>(buffer_.untyped_data());
  }

  // Null for an empty buffer, which stands for an absent one.
  float* optional(Shape shape) const { return count() ? as<float>(shape) : nullptr; }

  const uint8_t* bytes() const { return static_cast<const uint8_t*>(buffer_.untyped_data()); }

 private:
  template <class T>
  bool holds() const {
    if constexpr (std::is_same_v<T, float>) return buffer_.element_type() == ffi::F32;
    else if constexpr (std::is_same_v<T, int32_t>) return buffer_.element_type() == ffi::S32;
    else return item_bytes() == sizeof(T);
  }

  ffi::AnyBuffer buffer_;
  const char* name_;
};

// Hands out the arguments and the results in order.
class Call {
 public:
  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results) : arguments_(arguments), results_(results) {}

  Size inputs_left() const { return arguments_.size() - next_input_; }
  Size outputs_left() const { return results_.size() - next_output_; }

  Buffer input(const char* name) {
    require(inputs_left() > 0, name, "is missing");
    return {arguments_.get<ffi::AnyBuffer>(next_input_++).value(), name};
  }

  Buffer output(const char* name) {
    require(outputs_left() > 0, name, "is missing");
    return {*results_.get<ffi::AnyBuffer>(next_output_++).value(), name};
  }

 private:
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  size_t next_input_ = 0, next_output_ = 0;
};

// Turns a kernel's entry point into a handler, which reports a failed check or allocation as XLA's error.
template <auto Entry, class... Attributes>
ffi::Error handle(ffi::ThreadPool xla, ffi::RemainingArgs arguments, ffi::RemainingRets results, Attributes... attributes) {
  try {
    Call call(arguments, results);
    Pool::borrow = [xla](auto task) mutable { xla.Schedule(std::move(task)); };
    Entry(call, attributes...);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in elm's CPU kernel.");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("elm's CPU kernel: ") + error.what());
  }
}
