// The attention of one text of a stack, over its own rows.
#pragma once

#include "model/batch.h"
#include "model/sublayers.h"

namespace headwise {

void check_positions(const Attention& attention, const Batch& batch);

// Turns the first `heads` heads of one row, in place, if positions are rotary.
void rotate(const Attention& attention, const Batch& batch, Index sample, Index slot, Index heads, float* qkv);

// The queries at `slots`, which start at row 0 of `queries` and of `out`. `tokens` starts at the text's first token.
void attend(const Attention& attention, const Batch& batch, const Text& text, Span kv_heads, Span slots,
            FloatRows queries, FloatRows tokens, FloatRows out);

}  // namespace headwise
