#include "runtime/mersenne.h"

#include <algorithm>
#include <cstring>

#include "runtime/checks.h"

namespace headwise {

// How torch.get_rng_state() begins. Checkpoints store it, so it does not change.
struct TorchGenerator {
    static constexpr int size = 624, lag = 397;

    std::uint64_t seed;
    std::int32_t left, seeded;  // `left` is one more than the words that the block still has
    std::uint64_t next, block[size];
};

void draw_words(const View& state, const View& out) {
    constexpr int size = TorchGenerator::size, lag = TorchGenerator::lag;
    TorchGenerator generator;
    for (const View* array : {&state, &out}) {
        expect(*array, "a generator's bytes", Type::uint8, {array->shape[0]});
        require_rows(*array);
    }
    require(state.shape[0] >= Index(sizeof generator) && out.shape[0] % 4 == 0, "a generator's bytes are cut short");
    std::memcpy(&generator, state.data, sizeof generator);
    require(generator.left >= 1 && generator.next <= size && generator.next + generator.left <= size + 1,
            "not the state of PyTorch's generator");

    std::uint32_t block[2 * size], words[size];
    std::copy_n(generator.block, size, block);
    for (Index done = 0, count = out.shape[0] / 4; done < count;) {
        if (generator.left == 1) {
            for (int i = 0; i < size; ++i) {
                const std::uint32_t mixed = (block[i] & 0x80000000u) | (block[i + 1] & 0x7fffffffu);
                block[i + size] = block[i + lag] ^ (mixed >> 1) ^ (-(mixed & 1) & 0x9908b0dfu);
            }
            std::copy_n(block + size, size, block);
            generator.left = size + 1;
            generator.next = 0;
        }
        const int taken = int(lesser(generator.left - 1, count - done));
        const std::uint32_t* from = block + generator.next;
        for (int i = 0; i < taken; ++i) {
            std::uint32_t word = from[i] ^ (from[i] >> 11);
            word ^= (word << 7) & 0x9d2c5680u;
            word ^= (word << 15) & 0xefc60000u;
            words[i] = word ^ (word >> 18);
        }
        std::memcpy(out.at<unsigned char>(4 * done), words, 4 * taken);
        done += taken;
        generator.left -= taken;
        generator.next += taken;
    }
    std::copy_n(block, size, generator.block);
    std::memcpy(state.data, &generator, sizeof generator);
}

}  // namespace headwise
