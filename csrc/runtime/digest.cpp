#include "runtime/digest.h"

#include <cstring>
#include <vector>

#include "runtime/threads.h"

namespace headwise {
namespace {

using Word = std::uint64_t;
constexpr Index kChains = 4, kStep = 2 * kChains * sizeof(Word), kChunk = Index{64} << 10;
constexpr Word kSalt = 0x9e3779b97f4a7c15u, kSeed = 0xd6e8feb86659fd93u;

// Both halves of the product, so that a change in any bit of `a` or `b` spreads over the whole result.
Word mix(Word state, Word a, Word b) {
    const __uint128_t product = __uint128_t(a ^ kSalt) * (b ^ state);
    return (Word(product) ^ Word(product >> 64)) + state + a;
}

Word digest_chunk(const char* bytes, Index count) {
    Word chains[kChains] = {kSeed, 3 * kSeed, 5 * kSeed, 7 * kSeed};
    const auto absorb = [&](const char* from, Index size) {
        Word words[2 * kChains] = {};
        std::memcpy(words, from, size);
        for (Index i = 0; i < kChains; ++i) chains[i] = mix(chains[i], words[2 * i], words[2 * i + 1]);
    };
    Index done = 0;
    for (; done + kStep <= count; done += kStep) absorb(bytes + done, kStep);
    absorb(bytes + done, count - done);
    return mix(mix(kSeed, chains[0], chains[1]), chains[2], chains[3]);
}

}  // namespace

std::uint64_t digest(const View& array) {
    Index last = 0;
    for (int axis = 0; axis < array.rank; ++axis) {
        if (array.shape[axis] == 0) return kSeed;
        last += (array.shape[axis] - 1) * array.stride[axis];
    }
    const Index bytes = (last + 1) * bytes_of(array.type);
    std::vector<Word> chunks(ceil_div(bytes, kChunk));
    for_each_index(Index(chunks.size()), threads_for(double(bytes)), [&](Index i) {
        chunks[i] = digest_chunk(static_cast<const char*>(array.data) + i * kChunk, lesser(kChunk, bytes - i * kChunk));
    });
    Word all = kSeed;
    for (const Word chunk : chunks) all = mix(all, chunk, Word(bytes));
    return all;
}

}  // namespace headwise
