// Built once for each instruction set, with HEADWISE_ISA naming its namespace.
#include "attention/backward.h"
#include "attention/decode.h"
#include "attention/forward.h"
#include "attention/short.h"
#include "attention/stats.h"

namespace headwise::HEADWISE_ISA {
namespace {

void forward(const Problem& p, const ForwardArrays& arrays) {
    // A backward pass must get the very same scores again, so a call that it may follow stays in tiles.
    if (arrays.softmax.given || p.dropout || p.weight.given) return forward_in_tiles(p, arrays);
    if (p.queries > 1 && is_short(p)) return forward_short(p, arrays.out);
    p.queries <= kMostDecodeQueries ? decode(p, arrays.out) : forward_in_tiles(p, arrays);
}

// Nothing but multiply-adds on every thread: the peak that benchmarks compare with. Returns how many were done.
double multiply_adds(Index rounds) {
    struct Spinner {
        const Index& rounds;
        explicit Spinner(const Index& count) : rounds(count) {}
        void operator()(Index) const {
            volatile float opaque = 0.5f;
            const Vec factor = splat(opaque);
            Vec sums[kAccumulators];
            for (Vec& sum : sums) sum = splat(opaque);
            for (Index round = 0; round < rounds; ++round) {
                HW_UNROLL for (Vec& sum : sums)
                    sum = fma(sum, factor, factor);
            }
            HW_UNROLL for (const Vec& sum : sums)
                opaque = lane_sum(sum);
        }
    };
    const Index threads = threads_for(1e18);
    for_each_item<Spinner>(rounds, threads, threads);
    return double(threads) * double(rounds) * kAccumulators * kLanes;
}

}  // namespace

extern const Kernels kernels;
const Kernels kernels = {HW_NAME(HEADWISE_ISA), forward, backward, stats, dropout_mask, multiply_adds};

}  // namespace headwise::HEADWISE_ISA
