#include "model/layer.h"

#include "model/batch.h"
#include "runtime/request.h"

namespace headwise {
namespace {

// An array of [B, L, D] or [L, B, D] as float rows, in its own order. They are a copy unless they lie so already.
class TokenRows {
public:
    TokenRows(const View& array, bool batch_first, Scratch& scratch)
        : samples(array.shape[!batch_first]),
          length(array.shape[batch_first]),
          array_(array),
          batch_first_(batch_first) {
        const Index *shape = array.shape, *stride = array.stride;
        const bool is_flat = shape[0] == 1 || shape[1] == 1 || stride[0] == shape[1] * stride[1];
        is_copy_ = array.type != Type::float32 || !is_flat || stride[2] != 1;
        rows = is_copy_ ? take_rows(scratch, count(), shape[2])
                        : FloatRows{array.at<float>(0), stride[shape[1] == 1 ? 0 : 1]};
    }

    Index count() const { return samples * length; }
    Index sample_of(Index row) const { return batch_first_ ? row / length : row % samples; }
    Index slot_of(Index row) const { return batch_first_ ? row % length : row / samples; }

    Input read(Span some) const {
        for (Index row = some.begin; is_copy_ && row < some.end; ++row)
            selected_linear_kernels().read_row(in_array(row), array_.shape[2], rows[row]);
        return {rows.from(some.begin)};
    }

    void write(Span some) const {
        for (Index row = some.begin; is_copy_ && row < some.end; ++row)
            selected_linear_kernels().write_row(rows[row], array_.shape[2], in_array(row));
    }

    // [B, heads, L, size], of other rows in the same order.
    View heads_in(FloatRows other, Index heads, Index size) const {
        const Index step = other.stride;
        return {other.data,
                true,
                Type::float32,
                4,
                {samples, heads, length, size},
                {batch_first_ ? length * step : step, size, batch_first_ ? step : samples * step, 1}};
    }

    const Index samples, length;
    FloatRows rows;

private:
    TypedRow in_array(Index row) const { return row_of(array_, row / array_.shape[1], row % array_.shape[1]); }

    const View& array_;
    const bool batch_first_;
    bool is_copy_;
};

// Part of an axis. One that broadcasts stays as it is.
View narrowed(View view, int axis, Span part) {
    if (view.shape[axis] == 1) return view;
    view.data = static_cast<char*>(view.data) + part.begin * view.stride[axis] * bytes_of(view.type);
    view.shape[axis] = part.size();
    return view;
}

View array_of(const std::vector<float>& values, int rank, Index rows) {
    if (values.empty()) return {};
    const Index width = Index(values.size()) / rows;
    return {const_cast<float*>(values.data()), true, Type::float32, rank, {rows, width, 1, 1}, {width, 1, 0, 0}};
}

void check_angles(const std::optional<Angles>& angles, Index samples, Index length, Index head_size) {
    if (!angles) return;
    const auto& [cos, sin, first] = *angles;
    const Index width = cos.shape[2];
    for (const View& table : {cos, sin}) {
        expect(table, "angles", Type::float32, {table.shape[0] == 1 ? 1 : samples, cos.shape[1], width});
        require_rows(table);
    }
    require(first >= 0 && first <= cos.shape[1] - length, "a token has no angles");
    require(width <= head_size && width % 2 == 0, "a rotation must have an even width, and be no wider than a head");
}

// Feature 2i turns together with feature 2i + 1.
void rotate_neighbours(float* head, Index size, const float* cos, const float* sin) {
    for (Index i = 0; i < size / 2; ++i) {
        const float a = head[2 * i], b = head[2 * i + 1];
        head[2 * i] = a * cos[i] - b * sin[i], head[2 * i + 1] = b * cos[i] + a * sin[i];
    }
}

}  // namespace

// One checked call.
class Layer::Pass {
public:
    Pass(const Layer& layer, const LayerCall& call, const View& key, const View& value)
        : layer_(layer),
          call_(call),
          heads_(layer.groups_.heads),
          kv_heads_(layer.groups_.kv_heads()),
          has_keys_(!call.cache || call.cache->grows),
          is_joined_(has_keys_ && layer.qkv_ && !call.key.given && !call.value.given),
          query_(call.query, layer.batch_first_, scratch_),
          out_(call.out, layer.batch_first_, scratch_),
          key_(&key == &call.query ? query_ : TokenRows(key, layer.batch_first_, scratch_)),
          value_(&value == &key ? key_ : TokenRows(value, layer.batch_first_, scratch_)) {
        const Index key_rows = has_keys_ && !is_joined_ ? key_.count() : 0, units = layer.output_->inputs();
        q_ = take_rows(scratch_, query_.count(), (is_joined_ ? layer.qkv_ : layer.query_)->outputs());
        k_ = is_joined_ ? q_.from(0, layer.query_->outputs())
                        : take_rows(scratch_, key_rows, layer.key_->outputs() + layer.value_->outputs());
        v_ = k_.from(0, layer.key_->outputs());
        units_ = take_rows(scratch_, query_.count(), layer.gate_ ? 2 * units : units);
    }

    void run() const {
        const Layer& layer = layer_;
        const double of_keys = has_keys_ ? layer.key_->work() + layer.value_->work() : 0;
        const double opening = layer.query_->work() + (is_joined_ ? of_keys : 0);
        const double closing = layer.output_->work() + (layer.gate_ ? layer.gate_->work() : 0);
        const double work = double(greater(8, query_.count())) * (layer.query_->work() + closing) +
                            double(greater(8, key_.count())) * of_keys +
                            double(greater(8, query_.count())) * double(keys()) * 2 * double(layer.query_->outputs());
        with_team(work, [&] {
            if (has_keys_ && !is_joined_) for_each_block(key_.count(), of_keys, [&](Span rows) { open_keys(rows); });
            for_each_block(query_.count(), opening, [&](Span rows) { open_queries(rows); });
            attend();
            for_each_block(query_.count(), closing, [&](Span rows) { close(rows); });
        });
    }

private:
    Index keys() const { return call_.cache ? call_.cache->keys.shape[2] : key_.length; }

    void open_keys(Span rows) const {
        const Input key = key_.read(rows), value = call_.value.given ? value_.read(rows) : key;
        layer_.key_->apply(rows.size(), key, k_.from(rows.begin), layer_.value_->stretches());
        layer_.value_->apply(rows.size(), value, v_.from(rows.begin), layer_.query_->stretches());
        if (layer_.key_norm_ || call_.key_angles || call_.cache)
            for_each_row(rows, [&](Index row) { place_keys(row); });
    }

    void open_queries(Span rows) const {
        (is_joined_ ? layer_.qkv_ : layer_.query_)
            ->apply(rows.size(), query_.read(rows), q_.from(rows.begin),
                    (layer_.gate_ ? layer_.gate_ : layer_.output_)->stretches());
        const bool places_keys = is_joined_ && (layer_.key_norm_ || call_.key_angles || call_.cache);
        if (!places_keys && !layer_.query_norm_ && !call_.query_angles) return;
        for_each_row(rows, [&](Index row) {
            place(query_, row, q_[row], heads_, layer_.query_norm_, call_.query_angles);
            if (places_keys) place_keys(row);
        });
    }

    template <class Visit>
    void for_each_row(Span rows, Visit visit) const {
        const Index threads = threads_for(64 * double(rows.size() - 1) * double(layer_.query_->outputs()));
        for_each_index(rows.size(), threads, [&](Index i) { visit(rows.begin + i); });
    }

    // Gives one token's heads their norm and their rotation, in place.
    void place(const TokenRows& tokens, Index row, float* first, Index count, const std::optional<Norm>& norm,
               const std::optional<Angles>& angles) const {
        const FloatRows heads{first, layer_.head_size_};
        if (norm) norm->apply(count, heads, heads);
        if (!angles) return;
        const Index sample = tokens.sample_of(row), at = angles->first + tokens.slot_of(row);
        const float *cos = angles->cos.at<float>(sample, at), *sin = angles->sin.at<float>(sample, at);
        const auto rotate = layer_.interleaved_ ? rotate_neighbours : selected_linear_kernels().rotate;
        for (Index head = 0; head < count; ++head) rotate(heads[head], angles->cos.shape[2], cos, sin);
    }

    void place_keys(Index row) const {
        place(key_, row, k_[row], kv_heads_, layer_.key_norm_, call_.key_angles);
        if (!call_.cache) return;
        const Index sample = key_.sample_of(row), slot = keys() - key_.length + key_.slot_of(row);
        const auto store = [&, write_row = selected_linear_kernels().write_row](const float* heads, const View& to) {
            const Index size = to.shape[3], bytes = bytes_of(to.type);
            char* first = static_cast<char*>(to.data) + (sample * to.stride[0] + slot * to.stride[2]) * bytes;
            for (Index head = 0; head < kv_heads_; ++head)
                write_row(heads + head * size, size, {first + head * to.stride[1] * bytes, to.type, to.stride[3]});
        };
        store(k_[row], call_.cache->keys), store(v_[row], call_.cache->values);
    }

    void attend() const {
        const Layer& layer = layer_;
        const auto& cache = call_.cache;
        const FloatRows attended = units_.from(0, layer.gate_ ? layer.output_->inputs() : 0);
        const Request all{Task::forward,
                          {query_.heads_in(q_, heads_, layer.head_size_),
                           cache ? cache->keys : key_.heads_in(k_, kv_heads_, layer.head_size_),
                           cache ? cache->values : key_.heads_in(v_, kv_heads_, layer.value_size_),
                           call_.score_bias,
                           array_of(layer.alibi_, 1, heads_),
                           {},
                           array_of(layer.score_weight_, 2, heads_),
                           call_.offsets},
                          call_.mask_program,
                          call_.mask_operands,
                          call_.offset,
                          layer.scale_,
                          layer.softcap_,
                          0,
                          0,
                          {query_.heads_in(attended, heads_, layer.value_size_), {}}};
        if (layer.groups_.has_even_groups) return execute(all);
        // The kernel takes even groups, so each key-value head is a request of its own.
        for (Span shared{0, 1}; shared.begin < kv_heads_; ++shared.begin, ++shared.end) {
            const Span heads = layer.groups_.heads_of(shared);
            Request part = all;
            const auto narrow = [&](View& scores) {
                if (scores.rank != 4) return;
                require(scores.shape[1] == 1 || scores.shape[1] == heads_, "a mask or a bias has the wrong heads");
                scores = narrowed(scores, 1, heads);
            };
            std::vector<View>& in = part.inputs;
            narrow(in[0]), narrow(in[3]), narrow(part.arrays[0]);
            for (View& operand : part.mask_operands) narrow(operand);
            in[1] = narrowed(in[1], 1, shared), in[2] = narrowed(in[2], 1, shared);
            in[4] = narrowed(in[4], 0, heads), in[6] = narrowed(in[6], 0, heads);
            execute(part);
        }
    }

    void close(Span rows) const {
        const FloatRows units = units_.from(rows.begin);
        if (const auto& gate = layer_.gate_)
            gate->apply(rows.size(), {query_.rows.from(rows.begin)}, units, layer_.output_->stretches());
        layer_.output_->apply(rows.size(), {units, nullptr, bool(layer_.gate_), Activation::sigmoid},
                              out_.rows.from(rows.begin));
        out_.write(rows);
    }

    const Layer& layer_;
    const LayerCall& call_;
    const Index heads_, kv_heads_;
    const bool has_keys_, is_joined_;  // whether the call brings keys, and whether they come from its query
    Scratch scratch_;
    const TokenRows query_, out_, key_, value_;
    FloatRows q_, k_, v_, units_;  // a row of units is any gates, and then the heads' outputs
};

Layer::Layer(const LayerSpec& spec)
    : query_(spec.query),
      key_(spec.key),
      value_(spec.value),
      output_(spec.output),
      qkv_(spec.qkv.value_or(nullptr)),
      gate_(spec.gate.value_or(nullptr)),
      head_size_(spec.head_size),
      value_size_(spec.value_size),
      groups_(spec.kv_index),
      scale_(spec.scale),
      softcap_(spec.softcap),
      interleaved_(spec.interleaved),
      batch_first_(spec.batch_first) {
    const Index heads = groups_.heads, kv_heads = groups_.kv_heads();
    require(heads > 0, "it has no heads left");
    const auto holds = [](Index width, Index count, Index size) {
        return size > 0 && width % count == 0 && width / count == size;
    };
    require(holds(query_->outputs(), heads, head_size_) && holds(key_->outputs(), kv_heads, head_size_) &&
                holds(value_->outputs(), kv_heads, value_size_) && holds(output_->inputs(), heads, value_size_),
            "the projections do not fit those heads");
    require(!qkv_ || (qkv_->inputs() == query_->inputs() &&
                      qkv_->outputs() == query_->outputs() + key_->outputs() + value_->outputs()),
            "qkv is not the other three side by side");
    require(!gate_ || (gate_->inputs() == query_->inputs() && gate_->outputs() == output_->inputs()),
            "the gate does not fit the query and the heads");
    require(softcap_ >= 0, "a soft-cap is negative");
    query_norm_ = norm_of(spec.query_norm, head_size_), key_norm_ = norm_of(spec.key_norm, head_size_);
    if (spec.alibi.given) expect(spec.alibi, "alibi", Type::float32, {heads});
    if (spec.score_weight.given) expect(spec.score_weight, "score_weight", Type::float32, {heads, head_size_});
    for (Index head = 0; head < heads; ++head) {
        if (spec.alibi.given) alibi_.push_back(*spec.alibi.at<float>(head));
        for (Index i = 0; spec.score_weight.given && i < head_size_; ++i)
            score_weight_.push_back(*spec.score_weight.at<float>(head, i));
    }
}

void Layer::run(const LayerCall& call) const {
    const View &query = call.query, &key = call.key.given ? call.key : query;
    const View& value = call.value.given ? call.value : key;
    const Index samples = query.shape[!batch_first_], queries = query.shape[batch_first_];
    const bool has_keys = !call.cache || call.cache->grows;
    const Index keys = has_keys ? key.shape[batch_first_] : 0;
    const auto expect_tokens = [&](const View& array, const char* name, Index length, Index width) {
        expect_floats(array, name, {batch_first_ ? samples : length, batch_first_ ? length : samples, width});
        require(samples > 0 && length > 0 && width > 0, "an axis is empty");
    };
    expect_tokens(query, "query", queries, query_->inputs());
    expect_tokens(call.out, "out", queries, output_->outputs());
    if (has_keys)
        expect_tokens(key, "key", keys, key_->inputs()), expect_tokens(value, "value", keys, value_->inputs());
    require(has_keys || !(call.key.given || call.value.given), "a cache that does not grow takes no key or value");
    check_angles(call.query_angles, samples, queries, head_size_);
    check_angles(call.key_angles, samples, keys, head_size_);
    if (const auto& cache = call.cache) {
        const Index slots = cache->keys.shape[2];
        expect_floats(cache->keys, "the cache's keys", {samples, groups_.kv_heads(), slots, head_size_});
        expect_floats(cache->values, "the cache's values", {samples, groups_.kv_heads(), slots, value_size_});
        require(slots >= keys, "the cache has no room");
    }
    Pass(*this, call, key, value).run();
}

}  // namespace headwise
