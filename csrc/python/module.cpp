#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "../crew.h"
#include "interpreter.h"

namespace wave {
namespace {

// By Linux's names. An emulator shows the host's /proc/cpuinfo, but answers these itself.
std::map<std::string, bool> reported_features() {
#ifdef __x86_64__
  unsigned first = 0, unused;
  __get_cpuid_count(7, 1, &first, &unused, &unused, &unused);
  const bool has_avx2 = __builtin_cpu_supports("avx2");
  return {{"sse4_2", __builtin_cpu_supports("sse4.2")},
          {"sse4a", __builtin_cpu_supports("sse4a")},
          {"avx", __builtin_cpu_supports("avx")},
          {"avx2", has_avx2},
          {"fma", __builtin_cpu_supports("fma")},
          {"avx_vnni", has_avx2 && first & 1 << 4},
          {"avx512f", __builtin_cpu_supports("avx512f")},
          {"avx512_vnni", __builtin_cpu_supports("avx512vnni")}};
#else
  return {};
#endif
}

}  // namespace
}  // namespace wave

NB_MODULE(_native, m) {
  // Kernels are usually module globals, which Python need not free before it exits.
  nanobind::set_leak_warnings(false);
  wave::bind_launcher(m);
  wave::bind_model(m);
  m.def("reported_features", wave::reported_features);
  m.def("is_forked_child", wave::is_forked_child);
  m.def("openmp_cpus", [] { return wave::imported_torch() ? wave::openmp_cpus() : 0; });
}
