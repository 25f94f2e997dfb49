// Chooses among the builds of linear/kernels.cpp.
#include <string_view>

#include "linear/kernels.h"
#include "runtime/request.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// linear/kernels.cpp defines one of these each time it is built.
#define HW_DECLARE(name)                       \
    namespace name {                           \
    extern const LinearKernels linear_kernels; \
    }

namespace headwise {

HW_DECLARE(avx512_vnni)
HW_DECLARE(avx512)
HW_DECLARE(avx2_vnni)
HW_DECLARE(avx2)
HW_DECLARE(neon_dot)
HW_DECLARE(neon)
HW_DECLARE(baseline)

const LinearKernels& selected_linear_kernels([[maybe_unused]] bool wants_dot) {
    [[maybe_unused]] const std::string_view name = selected_kernels().name;
#if defined(HEADWISE_WIDE)
    // That build has the baseline alone.
#elif defined(__x86_64__)
    if (name == "avx512")
        return wants_dot && __builtin_cpu_supports("avx512vnni") ? avx512_vnni::linear_kernels : avx512::linear_kernels;
#if defined(HEADWISE_AVX_VNNI)
    static const bool has_avx_vnni = [] {
        unsigned features, unused;
        return __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && (features & 1u << 4);
    }();
    if (name == "avx2" && wants_dot && has_avx_vnni) return avx2_vnni::linear_kernels;
#endif
    if (name == "avx2") return avx2::linear_kernels;
#elif defined(__aarch64__)
#if defined(__linux__)
    wants_dot = wants_dot && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP);  // Apple's processors all have it
#endif
    if (name == "neon") return wants_dot ? neon_dot::linear_kernels : neon::linear_kernels;
#endif
    return baseline::linear_kernels;
}

}  // namespace headwise
