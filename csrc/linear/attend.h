// The attention of one text of a stack, over its own rows.
#pragma once

#include "linear/batch.h"
#include "linear/sublayers.h"

namespace headwise {

void check_positions(const SelfAttention& attention, const Batch& batch);

// `qkv` and `out` start at the text's first row. Queries and keys are rotated in place.
void attend(const SelfAttention& attention, const Batch& batch, const Text& text, Span heads, bool first_row_only,
            FloatRows qkv, FloatRows out);

}  // namespace headwise
