// Index expressions in postfix form, as `wave_lang/_codegen/cpu/launch.py` writes them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace wave {

class Formula {
 public:
  // Pairs of an opcode and its immediate. Throws unless they leave exactly one value.
  Formula(std::vector<int64_t> code, size_t fact_count) : code_(std::move(code)) {
    int depth = 0;
    bool valid = code_.size() % 2 == 0;
    for (size_t i = 0; valid && i < code_.size(); i += 2) {
      const int64_t op = code_[i];
      depth += op <= kFact ? 1 : op == kSelect ? -2 : -1;
      valid = op >= kNumber && op <= kSelect && depth >= 1 && depth <= kMostDepth &&
              (op != kFact || static_cast<size_t>(code_[i + 1]) < fact_count);
    }
    if (!valid || depth != 1) throw std::invalid_argument("malformed formula");
  }

  int64_t operator()(const int64_t* facts) const {
    int64_t stack[kMostDepth];
    int64_t* top = stack;  // one past the last value
    for (size_t i = 0; i < code_.size(); i += 2) {
      const int64_t op = code_[i];
      if (op <= kFact) {
        *top++ = op == kFact ? facts[code_[i + 1]] : code_[i + 1];
      } else if (op == kSelect) {
        top -= 2;
        top[-1] = top[-1] ? top[0] : top[1];
      } else {
        --top;
        top[-1] = apply(op, top[-1], top[0]);
      }
    }
    return top[-1];
  }

 private:
  enum { kNumber, kFact, kAdd, kMul, kFloorDiv, kMod, kMin, kMax, kLess, kEqual, kSelect };
  static constexpr int kMostDepth = 1024;  // enough for the deepest that the front end takes

  static int64_t floor_divide(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return b ? -a : a;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }

  static int64_t apply(int64_t op, int64_t a, int64_t b) {
    switch (op) {
      case kAdd: return a + b;
      case kMul: return a * b;
      case kFloorDiv: return floor_divide(a, b);
      case kMod: return b ? a - floor_divide(a, b) * b : 0;
      case kMin: return std::min(a, b);
      case kMax: return std::max(a, b);
      case kLess: return a < b;
      default: return a == b;
    }
  }

  std::vector<int64_t> code_;
};

}  // namespace wave
