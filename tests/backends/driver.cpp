// Serves the requests of driver.py on standard input. Each array gets an allocation of exactly its own extent, so that
// a sanitizer sees any access past either end.
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <list>
#include <map>
#include <stdexcept>
#include <thread>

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
    void read(Shared<Projection>& projection) { receive(), projection = projections.at(receive()); }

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

    static inline std::map<Index, Shared<Projection>> projections;
};

std::map<Index, std::function<void(Reader&)>> runners;  // by the number that driver.py gave each thing

template <class T, class Spec, class Call>
Shared<T> build(Reader& reader, Index number) {
    const auto built = std::make_shared<const T>(reader.next<Spec>());
    runners[number] = [built](Reader& call) { built->run(call.next<Call>()); };
    return built;
}

void attend(Reader& reader) {
    Request request;
    request.task = Task(reader.next<int>());
    const auto read = [&](auto&... fields) { (reader.read(fields), ...); };
    read(request.inputs, request.mask_program, request.mask_operands, request.offset, request.scale, request.softcap,
         request.dropout, request.seed, request.arrays);
    execute(request);
}

void serve(Reader& reader) {
    std::string command;
    reader.read(command);
    const Index number = receive();
    thread_count = receive();
    if (command == "attend") attend(reader);
    if (command == "run") runners.at(number)(reader);
    if (command == "Projection")
        Reader::projections[number] = build<Projection, ProjectionSpec, ProjectionCall>(reader, number);
    if (command == "FeedForward") build<FeedForward, FeedForwardSpec, FeedForwardCall>(reader, number);
    if (command == "Stack") build<Stack, StackSpec, StackCall>(reader, number);
}

}  // namespace

int main(int, char** arguments) {
    if (std::string(arguments[1]) != "best") select_instruction_set(arguments[1]);
    borrow_threads(std::uintptr_t(parallel_for), std::uintptr_t(get_num_threads));
    for (;;) {
        Reader reader;
        std::string error;
        Index is_index_error = 0;
        try {
            serve(reader);
        } catch (const std::logic_error& refusal) {
            error = refusal.what(), is_index_error = dynamic_cast<const std::out_of_range*>(&refusal) != nullptr;
            reader.arrays.clear();
        }
        const Index header[] = {is_index_error, Index(error.size())};
        send(header, sizeof header), send(error.data(), error.size());
        for (const std::vector<char>& array : reader.arrays) send(array.data(), array.size());
        std::fflush(stdout);
    }
}
