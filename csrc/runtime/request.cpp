#include "runtime/request.h"

#include <atomic>

#include "attention/mask.h"
#include "runtime/checks.h"

namespace headwise {

// kernels.cpp defines one of these each time it is built.
namespace avx512 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace baseline {
extern const Kernels kernels;
}

namespace {

std::vector<const Kernels*> runnable() {
    std::vector<const Kernels*> found;
#if defined(HEADWISE_WIDE)
    // That build has the baseline alone.
#elif defined(__x86_64__)
    __builtin_cpu_init();
    // Every processor with AVX2 and FMA has F16C too.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
        found.push_back(&avx512::kernels);
    if (has_avx2) found.push_back(&avx2::kernels);
#elif defined(__aarch64__)
    found.push_back(&neon::kernels);
#endif
    found.push_back(&baseline::kernels);
    return found;
}

std::atomic<const Kernels*> selected{runnable().front()};

Problem checked_problem(const Request& request) {
    const std::vector<View>& in = request.inputs;
    require(in.size() == 8, "expected 8 inputs");
    require(request.dropout >= 0 && request.dropout <= 1, "dropout must be from 0 to 1");
    Problem p{in[0],
              in[1],
              in[2],
              with_four_axes(in[3]),
              in[4],
              in[5],
              in[6],
              in[7],
              request.offset,
              float(request.scale),
              float(request.softcap),
              request.dropout,
              request.seed};
    p.batch = p.q.shape[0], p.heads = p.q.shape[1], p.queries = p.q.shape[2], p.head_dim = p.q.shape[3];
    p.kv_heads = p.k.shape[1], p.keys = p.k.shape[2], p.value_dim = p.v.shape[3];
    expect_floats(p.q, "q", {p.batch, p.heads, p.queries, p.head_dim});
    expect_floats(p.k, "k", {p.batch, p.kv_heads, p.keys, p.head_dim});
    expect_floats(p.v, "v", {p.batch, p.kv_heads, p.keys, p.value_dim});
    require(p.batch && p.heads && p.kv_heads && p.queries && p.keys && p.head_dim && p.value_dim, "an axis is empty");
    require(p.heads % p.kv_heads == 0, "the query heads are not a multiple of the key-value heads");
    if (p.bias.given) expect_floats(p.bias, "score_bias", {p.batch, p.heads, p.queries, p.keys}, true);
    if (p.alibi.given) expect(p.alibi, "alibi", Type::float32, {p.heads});
    if (p.sinks.given) expect(p.sinks, "sink_logits", Type::float32, {p.heads});
    if (p.weight.given) expect(p.weight, "w", Type::float32, {p.heads, p.head_dim});
    if (p.offsets.given) expect_broadcast(p.offsets, "offset", Type::int64, {p.batch});
    return p;
}

// The size of a first axis that holds one or more copies of `each` rows.
Index with_copies(const View& view, Index each) { return greater(1, view.shape[0] / each) * each; }

ForwardArrays checked_forward(const Problem& p, const std::vector<View>& in) {
    require(in.size() >= 2, "expected the output and the softmax");
    expect_floats(in[0], "out", {p.batch, p.heads, p.queries, p.value_dim});
    if (in[1].given) expect(in[1], "softmax", Type::float32, {p.batch, p.heads, p.queries, 2});
    return {in[0], in[1]};
}

BackwardArrays checked_backward(const Problem& p, const std::vector<View>& in) {
    require(in.size() == 9 && checked_forward(p, in).softmax.given, "expected the 9 arrays of a backward pass");
    const BackwardArrays a{in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7], in[8]};
    const Index stacked = with_copies(a.d_k, p.batch);
    expect_floats(a.d_out, "d_out", {p.batch, p.heads, p.queries, p.value_dim});
    expect_floats(a.d_q, "d_q", {p.batch, p.heads, p.queries, p.head_dim});
    expect(a.d_k, "d_k", Type::float32, {stacked, p.kv_heads, p.keys, p.head_dim});
    expect(a.d_v, "d_v", Type::float32, {stacked, p.kv_heads, p.keys, p.value_dim});
    const Index* bias = p.bias.shape;
    if (a.d_bias.given)
        expect(a.d_bias, "d_bias", Type::float32, {with_copies(a.d_bias, bias[0]), bias[1], bias[2], bias[3]});
    if (p.weight.given) expect(a.d_weight, "d_weight", Type::float32, {p.batch, p.heads, p.queries, p.head_dim});
    if (a.d_rows.given) expect(a.d_rows, "d_rows", Type::float32, {p.batch, p.heads, p.queries, 2});
    return a;
}

StatsArrays checked_stats(const Problem& p, const std::vector<View>& in) {
    require(in.size() == 3, "expected the 3 arrays of statistics");
    expect(in[0], "rows", Type::float32, {p.batch, p.heads, p.queries, 3});
    expect(in[1], "top_key", Type::int64, {p.batch, p.heads, p.queries});
    expect(in[2], "key_totals", Type::float32, {with_copies(in[2], p.batch), p.heads, p.keys});
    return {in[0], in[1], in[2]};
}

}  // namespace

void execute(const Request& request) {
    Problem p = checked_problem(request);
    const Mask mask(p, request.mask_program, request.mask_operands);
    p.mask = &mask;
    const Kernels& kernels = selected_kernels();
    switch (request.task) {
        case Task::forward:
            return kernels.forward(p, checked_forward(p, request.arrays));
        case Task::backward:
            return kernels.backward(p, checked_backward(p, request.arrays));
        case Task::stats:
            return kernels.stats(p, checked_stats(p, request.arrays));
        case Task::dropout_mask:
            require(request.arrays.size() == 1, "expected one array for the dropout mask");
            expect(request.arrays[0], "keep", Type::boolean, {p.batch, p.heads, p.queries, p.keys});
            return kernels.dropout_mask(p, request.arrays[0]);
    }
    require(false, "unknown task");
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable()) names.push_back(kernels->name);
    return names;
}

void select_instruction_set(const std::string& name) {
    for (const Kernels* kernels : runnable())
        if (name == kernels->name) return selected.store(kernels);
    require(false, "this processor cannot run that instruction set");
}

const Kernels& selected_kernels() { return *selected.load(); }

}  // namespace headwise
