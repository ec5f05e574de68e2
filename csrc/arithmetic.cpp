// The steps that compute with sizes and scalars. Each means what it does in IREE's VM, since the
// same file must give the same results there.
#include <algorithm>
#include <cmath>

#include "steps.h"

namespace wave {
namespace {

template <class T>
T divisor(T value) {
  if (!value) throw Refusal("a size or a scalar is divided by zero");
  return value;
}

template <class T>
void add_moves(Steps& steps, const std::string& type) {
  steps.add("select" + type, [](int32_t is_true, T a, T b) { return is_true ? a : b; });
  steps.add("switch" + type, [](Frame& frame, int32_t index, T otherwise, Registers cases) {
    return index >= 0 && index < cases.count ? read<T>(frame, cases.places[index]) : otherwise;
  });
  steps.add("global.load" + type, [](Frame& frame, Immediate offset) {
    T value;
    std::memcpy(&value, &frame.call.globals().bytes[offset.value], sizeof value);
    return value;
  });
  steps.add("global.store" + type, [](Frame& frame, Immediate offset, T value) {
    std::memcpy(&frame.call.globals_to_change().bytes[offset.value], &value, sizeof value);
  });
}

template <class S>
void add_integers(Steps& steps, const std::string& type) {
  using U = std::make_unsigned_t<S>;
  constexpr uint32_t kBits = 8 * sizeof(S);
  const auto add = [&](const std::string& name, const char* sign, auto body) {
    steps.add(name + type + sign, body);
  };
  add_moves<U>(steps, type);
  add("add", "", [](U a, U b) { return a + b; });
  add("sub", "", [](U a, U b) { return a - b; });
  add("mul", "", [](U a, U b) { return a * b; });
  add("fma", "", [](U a, U b, U c) { return a * b + c; });
  add("div", ".s", [](S a, S b) { return b == -1 ? -U(a) : U(a / divisor(b)); });
  add("div", ".u", [](U a, U b) { return a / divisor(b); });
  add("rem", ".s", [](S a, S b) { return b == -1 ? 0 : a % divisor(b); });
  add("rem", ".u", [](U a, U b) { return a % divisor(b); });
  add("abs", "", [](S a) { return a < 0 ? -U(a) : U(a); });
  add("min", ".s", [](S a, S b) { return std::min(a, b); });
  add("min", ".u", [](U a, U b) { return std::min(a, b); });
  add("max", ".s", [](S a, S b) { return std::max(a, b); });
  add("max", ".u", [](U a, U b) { return std::max(a, b); });
  add("not", "", [](U a) { return ~a; });
  add("and", "", [](U a, U b) { return a & b; });
  add("or", "", [](U a, U b) { return a | b; });
  add("xor", "", [](U a, U b) { return a ^ b; });
  add("ctlz", "", [](U a) { return U(a ? __builtin_clzll(a) - (64 - kBits) : kBits); });
  add("shl", "", [](U a, uint32_t n) { return a << n % kBits; });
  add("shr", ".s", [](S a, uint32_t n) { return a >> n % kBits; });
  add("shr", ".u", [](U a, uint32_t n) { return a >> n % kBits; });
  add("cmp.eq", "", [](U a, U b) { return a == b; });
  add("cmp.ne", "", [](U a, U b) { return a != b; });
  add("cmp.lt", ".s", [](S a, S b) { return a < b; });
  add("cmp.lt", ".u", [](U a, U b) { return a < b; });
  add("cmp.nz", "", [](U a) { return a != 0; });
}

template <class F>
void add_floats(Steps& steps, const std::string& type) {
  const auto add = [&](const std::string& name, auto body, const char* suffix = "") {
    steps.add(name + type + suffix, body);
  };
  add("add", [](F a, F b) { return a + b; });
  add("sub", [](F a, F b) { return a - b; });
  add("mul", [](F a, F b) { return a * b; });
  add("div", [](F a, F b) { return a / b; });
  add("rem", [](F a, F b) { return std::remainder(a, b); });
  add("fma", [](F a, F b, F c) { return a * b + c; });
  add("min", [](F a, F b) { return std::min(a, b); });
  add("max", [](F a, F b) { return std::max(a, b); });
  add("atan2", [](F a, F b) { return std::atan2(a, b); });
  add("pow", [](F a, F b) { return std::pow(a, b); });
  add("neg", [](F a) { return -a; });
  add("abs", [](F a) { return std::abs(a); });
  add("ceil", [](F a) { return std::ceil(a); });
  add("floor", [](F a) { return std::floor(a); });
  add("round", [](F a) { return std::round(a); });
  add("round", [](F a) { return std::nearbyint(a); }, ".even");
  add("atan", [](F a) { return std::atan(a); });
  add("cos", [](F a) { return std::cos(a); });
  add("sin", [](F a) { return std::sin(a); });
  add("exp", [](F a) { return std::exp(a); });
  add("exp2", [](F a) { return std::exp2(a); });
  add("expm1", [](F a) { return std::expm1(a); });
  add("log", [](F a) { return std::log(a); });
  add("log10", [](F a) { return std::log10(a); });
  add("log1p", [](F a) { return std::log1p(a); });
  add("log2", [](F a) { return std::log2(a); });
  add("rsqrt", [](F a) { return 1 / std::sqrt(a); });
  add("sqrt", [](F a) { return std::sqrt(a); });
  add("tanh", [](F a) { return std::tanh(a); });
  add("erf", [](F a) { return std::erf(a); });
  add("cmp.eq", [](F a, F b) { return a == b; }, ".o");
  add("cmp.eq", [](F a, F b) { return !(a < b || a > b); }, ".u");
  add("cmp.ne", [](F a, F b) { return a != b; }, ".o");
  add("cmp.ne", [](F a, F b) { return a != b; }, ".u");
  add("cmp.lt", [](F a, F b) { return a < b; }, ".o");
  add("cmp.lt", [](F a, F b) { return !(a >= b); }, ".u");
  add("cmp.lte", [](F a, F b) { return a <= b; }, ".o");
  add("cmp.lte", [](F a, F b) { return !(a > b); }, ".u");
  add("cmp.nan", [](F a) { return a != a; });
  add("cast.si32", [](int32_t a) { return F(a); });
  add("cast.ui32", [](uint32_t a) { return F(a); });
  add("cast.si64", [](int64_t a) { return F(a); });
  add("cast.ui64", [](uint64_t a) { return F(a); });
  add("cast", [](F a) { return int32_t(std::llround(a)); }, ".si32");
  add("cast", [](F a) { return uint32_t(std::llround(a)); }, ".ui32");
  add("cast", [](F a) { return int64_t(std::llround(a)); }, ".si64");
  add(
      "cast", [](F a) { return a >= 0x1p63 && a < 0x1p64 ? uint64_t(a) : std::llround(a); },
      ".ui64");
}

}  // namespace

void add_arithmetic(Steps& steps) {
  add_integers<int32_t>(steps, ".i32");
  add_integers<int64_t>(steps, ".i64");
  add_floats<float>(steps, ".f32");
  add_floats<double>(steps, ".f64");
  steps.add("const.i32", [](Immediate value) { return value.value; });
  steps.add("const.i64", [](Immediate low, Immediate high) {
    return uint64_t(uint32_t(high.value)) << 32 | uint32_t(low.value);
  });
  steps.add("copy.i32", [](uint32_t a) { return a; });
  steps.add("copy.i64", [](uint64_t a) { return a; });
  steps.add("ext.i8.i32.s", [](int32_t a) { return int32_t{int8_t(a)}; });
  steps.add("ext.i8.i32.u", [](uint32_t a) { return a & 0xFF; });
  steps.add("ext.i16.i32.s", [](int32_t a) { return int32_t{int16_t(a)}; });
  steps.add("ext.i16.i32.u", [](uint32_t a) { return a & 0xFFFF; });
  steps.add("ext.i32.i64.s", [](int32_t a) { return int64_t{a}; });
  steps.add("ext.i32.i64.u", [](uint32_t a) { return uint64_t{a}; });
  steps.add("ext.f32.f64", [](float a) { return double{a}; });
  steps.add("trunc.f64.f32", [](double a) { return float(a); });
}

}  // namespace wave
