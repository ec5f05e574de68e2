// Makes a `Step` of a plain function, whose types say how its operands are read.
#pragma once

#include <cstring>
#include <string>
#include <tuple>
#include <type_traits>
#include <unordered_map>

#include "program.h"

namespace wave {

// An operand that is a number of the code itself, and no register.
struct Immediate {
  int32_t value;
};

// Registers, which follow their count.
struct Registers {
  const int32_t* places;
  int32_t count;

  const int32_t* begin() const { return places; }
  const int32_t* end() const { return places + count; }
};

// A number, a pointer that may be null, or a reference to an object that must be there.
template <class T>
T read(const Frame& frame, int32_t place) {
  if constexpr (std::is_arithmetic_v<T>) {
    T value;
    std::memcpy(&value, &frame.words[place], sizeof value);
    return value;
  } else if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(frame.references[~place].get());
  } else {
    const auto object = read<std::remove_reference_t<T>*>(frame, place);
    if (!object) throw Fault("its plan uses an object that has not been made");
    return *object;
  }
}

template <class T>
T next_operand(Frame& frame, const int32_t*& at) {
  if constexpr (std::is_same_v<T, Frame&>) {
    return frame;
  } else if constexpr (std::is_same_v<T, Immediate>) {
    return {*at++};
  } else if constexpr (std::is_same_v<T, Registers>) {
    const Registers found{at + 1, *at};
    at = found.end();
    return found;
  } else {
    return read<T>(frame, *at++);
  }
}

template <class T>
void write(Frame& frame, int32_t place, T value) {
  if constexpr (std::is_same_v<T, bool>)
    frame.words[place] = value;
  else if constexpr (std::is_arithmetic_v<T>)
    std::memcpy(&frame.words[place], &value, sizeof value);
  else
    frame.references[~place] = std::move(value);
}

// The register for the result, if there is one, follows the operands.
template <class Body, class Result, class... Operands>
Step step_of(Body body, Result (Body::*)(Operands...) const) {
  static std::optional<Body> kept;
  kept.emplace(body);
  return [](Frame& frame, const int32_t* at) {
    std::tuple<Operands...> operands{next_operand<Operands>(frame, at)...};
    if constexpr (std::is_void_v<Result>)
      std::apply(*kept, operands);
    else
      write(frame, *at++, std::apply(*kept, operands));
    return at;
  };
}

// Stored plans name their steps, so a name keeps its meaning and its operands.
struct Steps : std::unordered_map<std::string, Step> {
  template <class Body>
  void add(const std::string& name, Body body) {
    put(name, step_of(body, &Body::operator()));
  }
  // For one that chooses the next step itself.
  void put(const std::string& name, Step step);
};

void add_arithmetic(Steps& steps);

}  // namespace wave
