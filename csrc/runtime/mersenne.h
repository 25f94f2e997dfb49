// PyTorch's CPU generator, the Mersenne Twister, a block of words at a time. A sampled token takes two words for each
// entry of the vocabulary, and PyTorch makes them one by one.
#pragma once

#include "runtime/problem.h"

namespace headwise {

// Fills `out`, bytes in a row, with the generator's next 32-bit words, and moves `state` past them.
void draw_words(const View& state, const View& out);

}  // namespace headwise
