// Serves the requests of driver.py on standard input. Each array gets an allocation of exactly its own extent, so that
// a sanitizer sees any access past either end.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <map>
#include <stdexcept>
#include <thread>

#include "model/layer.h"
#include "model/stack.h"
#include "runtime/request.h"
#include "runtime/threads.h"

using namespace headwise;

namespace {

Index thread_count = 1;

std::int32_t get_num_threads(std::uint32_t* count) { return *count = std::uint32_t(thread_count), 0; }

std::int32_t parallel_for(Index begin, Index end, Index, void (*job)(Index, Index, void*), void* context) {
    std::vector<std::thread> threads;
    for (Index i = begin; i < end; ++i) threads.emplace_back(job, i, i + 1, context);
    for (std::thread& thread : threads) thread.join();
    return 0;
}

void receive(void* to, std::size_t bytes) {
    if (bytes && std::fread(to, 1, bytes, stdin) != bytes) std::exit(0);
}

void send(const void* from, std::size_t bytes) {
    if (bytes) std::fwrite(from, 1, bytes, stdout);
}

template <class T = Index>
T receive() {
    T value;
    receive(&value, sizeof value);
    return value;
}

template <class T>
std::map<Index, std::shared_ptr<T>> built;  // by the number that driver.py gave each thing

// The fields of one request, by the types of the core's structs. driver.py sends each value in the same way.
struct Reader {
    std::list<std::vector<char>> arrays;

    void read(std::string& text) {
        text.resize(receive());
        receive(text.data(), text.size());
    }

    void read(View& view) {
        if (!receive()) return;
        view = {nullptr, true, Type(receive()), int(receive())};
        for (int axis = 0; axis < view.rank; ++axis) {
            view.shape[axis] = receive();
            view.stride[axis] = receive() * (view.shape[axis] != 1);
        }
        view.data = arrays.emplace_back(receive()).data();
        receive(view.data, arrays.back().size());
    }

    void read(Weight& weight) { read(static_cast<View&>(weight)); }

    template <class T>
    void read(std::shared_ptr<T>& thing) {
        receive(), thing = built<T>.at(receive());
    }

    template <class T>
    void read(std::optional<T>& value) {
        const int is_given = std::fgetc(stdin);
        std::ungetc(is_given, stdin);
        is_given ? read(value.emplace()) : void(receive());
    }

    template <class T>
    void read(std::vector<T>& values) {
        receive(), values.resize(receive());
        for (T& value : values) read(value);
    }

    template <class T>
    void read(T& value) {
        const Index tag = receive();
        std::string text;
        if constexpr (std::is_arithmetic_v<T>) {
            value = tag == 1 ? T(receive()) : T(receive<double>());
        } else if constexpr (std::is_enum_v<T>) {
            read(text), value = enum_named<T>(text);
        } else {
            if (read(text); split_names(text.c_str()) != split_names(T::kFieldNames)) std::abort();
            value.fields([&](auto&... fields) { (read(fields), ...); });
        }
    }

    template <class T>
    T next() {
        T value{};
        read(value);
        return value;
    }
};

template <class T, class Spec>
void build(Reader& reader, Index number) {
    built<T>[number] = std::make_shared<T>(reader.next<Spec>());
}

template <class T, class Call>
void call(Reader& reader, Index number, void (T::*method)(const Call&) const) {
    (*built<const T>.at(number).*method)(reader.next<Call>());
}

// Gives the method's result, if it has one.
Index serve_cache(Reader& reader, const std::string& method, Cache& cache) {
    if (method == "append") cache.append(reader.next<CacheSlots>());
    if (method == "read") cache.read(reader.next<CacheSlots>());
    if (method == "crop") cache.crop(reader.next<Index>());
    if (method == "share") {
        const auto other = reader.next<std::shared_ptr<Cache>>();
        cache.share(*other, reader.next<std::vector<Index>>());
    }
    return method == "slots" ? cache.slots() : cache.bytes();
}

void attend(Reader& reader) {
    Request request;
    request.task = Task(reader.next<int>());
    const auto read = [&](auto&... fields) { (reader.read(fields), ...); };
    read(request.inputs, request.mask_program, request.mask_operands, request.offset, request.scale, request.softcap,
         request.dropout, request.seed, request.arrays);
    execute(request);
}

Index serve(Reader& reader) {
    std::string command;
    reader.read(command);
    const Index number = receive();
    thread_count = receive();
    if (command == "attend") attend(reader);
    if (command == "Matrix") build<const Matrix, MatrixSpec>(reader, number);
    if (command == "Matrix.unpack") call(reader, number, &Matrix::unpack);
    if (command == "Matrix.look_up") call(reader, number, &Matrix::look_up);
    if (command == "Matrix.bytes") return built<const Matrix>.at(number)->bytes();
    if (command == "Projection") build<const Projection, ProjectionSpec>(reader, number);
    if (command == "Projection.run") call(reader, number, &Projection::run);
    if (command == "FeedForward") build<const FeedForward, FeedForwardSpec>(reader, number);
    if (command == "FeedForward.run") call(reader, number, &FeedForward::run);
    if (command == "Layer") build<const Layer, LayerSpec>(reader, number);
    if (command == "Layer.run") call(reader, number, &Layer::run);
    if (command == "Stack") build<const Stack, StackSpec>(reader, number);
    if (command == "Stack.run") call(reader, number, &Stack::run);
    if (command == "Stack.project_source") call(reader, number, &Stack::project_source);
    if (command == "Cache") build<Cache, CacheSpec>(reader, number);
    const std::string prefix = "Cache.";
    return command.find(prefix) ? 0 : serve_cache(reader, command.substr(prefix.size()), *built<Cache>.at(number));
}

}  // namespace

int main(int, char** arguments) {
    if (std::string(arguments[1]) != "best") select_instruction_set(arguments[1]);
    borrow_threads(std::uintptr_t(parallel_for), std::uintptr_t(get_num_threads));
    for (;;) {
        Reader reader;
        std::string error;
        Index kind = 0, result = 0;
        try {
            result = serve(reader);
        } catch (const std::exception& refusal) {
            error = refusal.what(), kind = dynamic_cast<const std::out_of_range*>(&refusal)  ? 1
                                           : dynamic_cast<const std::logic_error*>(&refusal) ? 0
                                                                                             : 2;
            reader.arrays.clear();
        }
        const Index header[] = {kind, Index(error.size()), result};
        send(header, sizeof header), send(error.data(), error.size());
        for (const std::vector<char>& array : reader.arrays) send(array.data(), array.size());
        std::fflush(stdout);
    }
}
